"""Keeps the programs that `jaxdecode run` compiles, for its next run."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

_CACHE_ERROR = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w+)")


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, in the user's cache folder unless JAX has been given one."""
    ours = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxdecode")
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(ours))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # The small ones add up.
    show = warnings.showwarning

    # JAX compiles what it cannot read, so the user has nothing to do. But it never replaces an
    # entry, and one that Ctrl-C or a full disk cut short would cost time on every run.
    def repair(message: Warning | str, *args: Any, **keywords: Any) -> None:
        if not (error := _CACHE_ERROR.match(str(message))):
            show(message, *args, **keywords)
        elif error[1] == "reading":
            with contextlib.suppress(OSError):
                for entry in ours.glob(f"{error[2]}-*"):
                    entry.unlink()

    warnings.showwarning = repair
