"""Continuous batching: requests, the slots that hold them, and the loop that runs them."""
