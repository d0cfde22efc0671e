"""Requests in, events out: continuous batching over a pool of pages."""
