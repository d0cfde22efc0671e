"""Before GPU kernels first serve a model, a miniature of it must match the reference on them."""
