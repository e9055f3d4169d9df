"""What calls say of their work. These are no tuples, so that they can gain fields."""

from dataclasses import dataclass
from typing import Any

from .errors import warn


@dataclass(frozen=True, kw_only=True)
class Loss:
    """How far a lossy archive is from its source.

    `bits` is the rate that was asked for. The rounded `weights` took `bytes`, and take `stored_bytes` in the
    archive. `relative_error` is the root mean square of their errors, over that of their values.
    """

    __module__ = "weightpack"
    bits: float
    bytes: int
    stored_bytes: int
    weights: int
    relative_error: float


@dataclass(frozen=True, kw_only=True)
class Report:
    """What was done: the number of `files`, their `bytes` unpacked, and their `stored_bytes` packed.

    Of `bytes`, it gives the share that was meant for a GPU and decoded on the CPU, the share that a GPU
    encoded, and the share packed as a difference from a base. `loss` is `None` unless the archive is lossy.
    `files_resumed` counts the files that an earlier, stopped call had finished.
    """

    __module__ = "weightpack"
    files: int
    files_resumed: int
    bytes: int
    stored_bytes: int
    bytes_decoded_on_cpu: int
    bytes_encoded_on_gpu: int
    bytes_from_base: int
    loss: Loss | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What has been loaded: the bytes read from files, the bytes of tensors made from them, and the share of
    those that was meant for a GPU and decoded on the CPU."""

    __module__ = "weightpack"
    bytes_in: int
    bytes_out: int
    bytes_decoded_on_cpu: int


def report_from(fields: dict[str, Any]) -> Report:
    for line in fields.pop("warnings"):
        warn(None, None, line)
    loss = fields.pop("loss")
    return Report(**fields, loss=loss and Loss(**loss))
