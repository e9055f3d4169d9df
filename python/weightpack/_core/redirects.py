"""Where our own loads and saves find a path. Under `enable`, it may name a packed file's original."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass


@dataclass
class Redirects:
    # Gives the file to read.
    to_load: Callable[[str], str]
    # Gives the file to write, and finishes the save at the end of its block.
    to_save: Callable[[str], AbstractContextManager[str]]


redirects = Redirects(to_load=str, to_save=nullcontext)
