"""Selection in plain JAX, file for file with the kernels: summary, selector and row."""
