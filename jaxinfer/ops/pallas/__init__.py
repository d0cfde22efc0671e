"""The back end that calls the Mosaic GPU kernels of pallas_kernels/."""
