"""Keeps the programs that `jaxdecode run` compiles, for its next run."""

import os
import warnings

import jax


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, in the user's cache folder unless JAX has been given one."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(home, "jaxdecode"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # The small ones add up.
    # JAX compiles whatever it cannot read or write there, so the user has nothing to do.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
