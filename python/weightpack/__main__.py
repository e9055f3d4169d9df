"""`python -m weightpack` is the `weightpack` command."""

import sys

from ._core.command import main

if __name__ == "__main__":
    sys.exit(main())
