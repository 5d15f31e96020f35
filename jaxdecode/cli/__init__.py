"""The command line: `jaxdecode run`, `jaxdecode bench` and `jaxdecode check`."""

from jaxdecode.cli.command import main

__all__ = ["main"]
