"""Measuring a model's speed and loss."""
