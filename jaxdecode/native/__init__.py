"""The CPU's backend: C++ behind `jax.ffi`, whose source is in `src/`."""
