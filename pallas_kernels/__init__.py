"""Mosaic GPU kernels behind jaxdecode. Private: they take `[rows, ...]` and validate nothing."""
