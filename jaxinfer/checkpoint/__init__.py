"""A model's weights and all that goes with them, in memory and as an Orbax checkpoint."""
