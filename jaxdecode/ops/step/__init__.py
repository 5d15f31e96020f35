"""One step under rules, as `next_token` and every loop take it. `sequence.py` has its order."""
