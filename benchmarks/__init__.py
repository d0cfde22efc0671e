"""Benchmarks against other runtimes. Run them from the repository's root, as the Makefile does."""
