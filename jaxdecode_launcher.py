"""Starts the `jaxdecode` command, so that Ctrl-C ends it at once, whatever it is doing.

It stands outside the package because importing any part of that imports JAX, which takes seconds.
"""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

_STDERR = 2
_INTERRUPTED = 130
_SHOW_CURSOR = b"\x1b[?25h\n"  # A progress bar hides it.


def main() -> int:
    # Python handles a signal only on the main thread, and not while that waits for XLA.
    try:
        return ThreadPoolExecutor(1).submit(_command).result()
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # Ctrl-C may have ended the reader of a pipe too.
            os.write(_STDERR, _SHOW_CURSOR * os.isatty(_STDERR) + b"jaxdecode: interrupted.\n")
        os._exit(_INTERRUPTED)  # An orderly exit would wait for XLA to finish.


def _command() -> int:
    from jaxdecode import cli

    return cli.main()
