"""Runs the PTX that the real compiler makes of a kernel, in NumPy.

The Pallas interpreter runs a kernel's source, so it cannot see a fault in the lowering: a
misaligned vector load, an unsigned comparison, a missing barrier. This sees those. It does not
see what `ptxas` does afterwards, and its approximate functions are more exact than a GPU's.
"""
