"""Mosaic GPU kernels for Hopper: arrays in, arrays out. The kernels need jax 0.11.2 or later."""
