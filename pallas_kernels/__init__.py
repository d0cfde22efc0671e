"""Mosaic GPU kernels for NVIDIA GPUs since Ampere: arrays in, arrays out."""
