"""KL divergence against size, beside llama-quantize."""
