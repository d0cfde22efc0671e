"""Tools: their definitions, and each model family's way of calling them."""
