"""The KV cache as the host sees it: the block pool, the prefix cache and its tiers."""
