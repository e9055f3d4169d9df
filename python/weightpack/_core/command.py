"""The `weightpack` command."""

import signal
import sys

from .._native import run_command


def main() -> int:
    # Python's handler would only note Ctrl-C for later. The command sets up its own where it has to clean up.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(["weightpack", *sys.argv[1:]])
