"""The GPU check. scripts/gpu-check runs it."""
