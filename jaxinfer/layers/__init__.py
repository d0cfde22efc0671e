"""Flax NNX blocks. They declare their weights and caches, and leave the arithmetic to `ops`."""
