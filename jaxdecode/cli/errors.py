"""Turns what goes wrong into one line and an exit status."""

import errno
import os
import sys
from collections.abc import Callable

import jax

from jaxdecode.cli.terminal import note
from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import Checks
from jaxdecode.demo.errors import InputError, first_line

_DEMO_MODULES = ("huggingface_hub", "jinja2", "PIL", "safetensors", "transformers")
_WRITE_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)
_BAD_INPUT = 2
# As a shell reports a program that these signals killed.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def path_of(implementation: str) -> str:
    """Which one runs here. Ask before any long work, since perhaps none can."""
    try:
        return Backend.resolve(Checks(f"--implementation {implementation}"), implementation).path
    except (ValueError, RuntimeError) as error:
        raise InputError(str(error)) from None


def exit_status(command: Callable[[], int]) -> int:
    try:
        status = command()
        sys.stdout.flush()
        return status
    except InputError as error:
        note(f"jaxdecode: {error}")
        return _BAD_INPUT
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _DEMO_MODULES:
            raise
        note(f"jaxdecode: a checkpoint needs {error.name}; run pip install 'jaxdecode[demo]'.")
        return _BAD_INPUT
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        note(
            f"jaxdecode: out of memory; try smaller sizes or a 16-bit dtype ({first_line(error)})."
        )
        return 1
    except KeyboardInterrupt:
        note("jaxdecode: interrupted.")
        return _INTERRUPTED
    except OSError as error:
        if error.filename is not None or error.errno not in _WRITE_ERRORS:
            raise
        # Python flushes again on exit, and would complain about the same output.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            return _BROKEN_PIPE
        note(f"jaxdecode: cannot write the output: {error.strerror}.")
        return _BAD_INPUT
