"""A compact Llama and vision tower, run from a config file through the public API."""
