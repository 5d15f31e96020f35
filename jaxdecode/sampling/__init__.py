"""What the backends share: the settings, the ranking of tokens, the noise and the sampler.

The sampler runs unchanged inside the kernels and under XLA, so that the two cannot drift. It keeps
to the primitives that Mosaic GPU lowers, and imports no Pallas. The C++ in `native/` follows it.
"""
