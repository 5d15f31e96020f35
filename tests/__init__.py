import jax

KERNELS_SUPPORTED = jax.__version_info__ >= (0, 11, 2)
