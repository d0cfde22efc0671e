"""What serving costs, and whether a server lasts. `make bench-serving` runs them."""
