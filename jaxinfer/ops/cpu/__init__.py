"""The back end that calls the kernels of `cpu_kernels`."""

from jaxinfer.ops.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
