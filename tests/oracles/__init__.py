"""Plain NumPy references. They import neither JAX nor the code under test."""
