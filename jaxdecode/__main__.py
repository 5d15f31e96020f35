"""`python -m jaxdecode`."""

import sys

from jaxdecode_launcher import main

if __name__ == "__main__":
    sys.exit(main())
