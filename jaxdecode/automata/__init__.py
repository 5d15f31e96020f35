"""Automata over token ids: how they are stored, built on the host, and walked on the device."""
