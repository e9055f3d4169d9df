"""What a compressed weight gives to those who would change it, or ask for memory that it does not have."""

from typing import Any, NoReturn

from .._core.errors import bad_argument


def refuse(use: str, name: str | None) -> NoReturn:
    raise bad_argument(None, name, f"a compressed weight cannot be {use}; clone() gives an ordinary copy")


def refuse_change(change: str, name: str | None) -> NoReturn:
    cause = f"a compressed weight cannot be {change}; do that before compressing the model"
    raise bad_argument(None, name, cause)


def refuse_memory(owner: Any, *_arguments: Any, **_options: Any) -> NoReturn:
    """A method of a weight, or of its storage."""
    refuse("reached through its memory", owner.weight_name)
