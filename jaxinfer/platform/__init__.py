"""The machine and the process: devices, memory, the cache folder, signals and the console."""
