"""The decode step of language models: all between the last layer and the next input."""

from jaxdecode.loops.stopping import Finish

__version__ = "0.1.0"

__all__ = ["Finish"]
