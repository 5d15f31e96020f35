"""Loops that drive a model function."""
