"""`python -m weightpack` is the `weightpack` command."""

import sys

from ._command import main

sys.exit(main())
