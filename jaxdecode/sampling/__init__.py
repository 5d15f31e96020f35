"""Plain JAX that runs unchanged inside the kernels and under XLA, so that the two cannot drift.

Nothing here imports Pallas, and all of it keeps to the primitives that Mosaic GPU lowers.
"""
