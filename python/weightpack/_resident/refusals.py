"""What a compressed weight gives to those who ask for memory that it does not have."""

from typing import Any, NoReturn

from .._core.errors import bad_argument


def refuse(use: str) -> NoReturn:
    raise bad_argument(None, None, f"a compressed weight cannot be {use}; clone() gives an ordinary copy")


def refuse_memory(*_arguments: Any, **_options: Any) -> NoReturn:
    refuse("reached through its memory")
