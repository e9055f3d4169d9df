"""`weightpack run` puts this on PYTHONPATH, so that each Python process starts with `weightpack.enable()`."""

import os
import sys


def _start():
    # This module hides any other of its name, which must still run.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        _enable()


def _enable():
    try:
        from weightpack import enable
    except ImportError as error:
        # The program may start tools that use another Python, and those must still run.
        sys.stderr.write(f"weightpack: {sys.executable} cannot open packed models: {error}\n")
    else:
        enable()


_start()
