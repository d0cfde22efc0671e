"""Networks that read a whole input in one pass: towers, sources, conformers and the VAD."""
