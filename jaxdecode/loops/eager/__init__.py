"""Runs loops that were called outside `jit`, through one small cache of compiled programs."""
