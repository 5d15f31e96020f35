"""Beam search: one step, the loop around it, and the reordering of a model's state."""
