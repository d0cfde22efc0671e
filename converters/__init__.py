"""Reading other people's model files, and writing them as checkpoints."""
