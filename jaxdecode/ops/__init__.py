"""The operators: one file per topic, each with its checks and its XLA implementation."""
