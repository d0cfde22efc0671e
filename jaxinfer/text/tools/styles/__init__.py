"""How each model family writes tool calls: reading them, and the grammar that enforces them."""
