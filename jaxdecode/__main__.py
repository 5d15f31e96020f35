"""`python -m jaxdecode`."""

import sys

from jaxdecode.cli import main

if __name__ == "__main__":
    sys.exit(main())
