"""The loops' constraints, a file each. `base.py` says what one is; `registry.py` lists them."""
