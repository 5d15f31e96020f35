"""Loads the compiled library, and registers its handlers with XLA."""

import ctypes
from pathlib import Path

import jax

_HANDLERS = ("next_token", "top_k", "beam_top_k", "min_p_filter", "follow", "allowed")

try:
    _library = ctypes.CDLL(str(Path(__file__).with_name("libjaxdecode.so")))
except OSError as error:
    MISSING: str | None = (
        f"its C++ library did not load ({error}). It is built when jaxdecode is installed, so "
        "install a C++17 compiler, such as g++ or clang++, and then install jaxdecode again, with "
        "pip's --force-reinstall --no-cache-dir or uv's --reinstall --no-cache"
    )
else:
    MISSING = None
    # At import, since a program that was compiled ahead of time may be loaded and never traced.
    for _name in (f"jaxdecode_{handler}" for handler in _HANDLERS):
        jax.ffi.register_ffi_target(_name, jax.ffi.pycapsule(_library[_name]), platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(_name)


def vector_bits() -> int:
    """The width of the vectors in use."""
    return 32 * _library.jaxdecode_lanes()


def limit_vector_bits(most: int) -> None:
    """Keeps the whole process to 128, 256 or 512 bits, so that one CPU can check every build."""
    _library.jaxdecode_limit_lanes(most // 32)
