"""Loads the compiled library, and registers its handlers with XLA."""

import ctypes
import re
from pathlib import Path

import jax

_HANDLERS = (
    "next_token",
    "top_k",
    "beam_top_k",
    "min_p_filter",
    "are_probabilities",
    "draw_residual",
    "follow",
    "allowed",
)
_OLDEST_FFI = (0, 3)  # That of jaxlib 0.10.2, which every supported jaxlib accepts.
_REINSTALL = (
    "install jaxdecode again, with pip's --force-reinstall --no-cache-dir or uv's --reinstall "
    "--no-cache"
)


def _ffi_of_jaxlib() -> tuple[int, ...]:
    """The version of XLA's foreign function interface. Only its header tells."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def _register(library: ctypes.CDLL) -> str | None:
    """Returns why it cannot. A handler that is too new would stop the whole CPU backend."""
    needed = library.jaxdecode_ffi_major(), library.jaxdecode_ffi_minor()
    if needed > _OLDEST_FFI and needed > (present := _ffi_of_jaxlib()):
        return (
            f"its C++ library needs version {needed[0]}.{needed[1]} of XLA's FFI, and the jaxlib "
            f"of JAX {jax.__version__} has {present[0]}.{present[1]}. Upgrade JAX, or with this "
            f"one in place {_REINSTALL}, and with --no-build-isolation"
        )
    for name in (f"jaxdecode_{handler}" for handler in _HANDLERS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return None


try:
    _library = ctypes.CDLL(str(Path(__file__).with_name("libjaxdecode.so")))
    # At import, since a program that was compiled ahead of time may be loaded and never traced.
    MISSING = _register(_library)
except (OSError, AttributeError) as error:  # The second is a library from an older source.
    MISSING = (
        f"its C++ library did not load ({error}). It is built when jaxdecode is installed, so "
        f"install a C++17 compiler, such as g++ or clang++, and then {_REINSTALL}"
    )


def vector_bits() -> int:
    """The width of the vectors in use."""
    return 32 * _library.jaxdecode_lanes()


def limit_vector_bits(most: int) -> None:
    """Keeps the whole process to 128, 256 or 512 bits, so that one CPU can check every build."""
    _library.jaxdecode_limit_lanes(most // 32)
