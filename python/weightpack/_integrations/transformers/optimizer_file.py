"""The file that `pack_checkpoints` leaves in place of a Trainer's `optimizer.pt`.

Without one, a Trainer that lacks that call would resume with a new optimizer, and say nothing.
"""

from pathlib import Path

NAME = "optimizer.pt"
_START = "The state is in optimizer/. To resume, call weightpack.torch"
HINT = f"{_START}.pack_checkpoints(trainer)"
# A pickle that names the hint as its one global. PyTorch refuses that, and quotes it.
STAND_IN = f"c{_START}\npack_checkpoints(trainer)\n".encode()


def is_stand_in(path: Path) -> bool:
    if path.name != NAME or not path.is_file():
        return False
    with open(path, "rb") as file:
        return _START.encode() in file.read(len(STAND_IN))
