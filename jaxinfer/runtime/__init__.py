"""Compiled programs, and the device memory that they run on."""
