"""The CPU's kernels: Python that is traced, and compiled by LLVM for the machine that runs it."""
