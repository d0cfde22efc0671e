"""Speculative decoding. A plan sees it as a `Speculation`, and the engine as a `Speculator`."""
