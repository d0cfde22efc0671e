"""A short file for each family of models, and for each kind of tower."""
