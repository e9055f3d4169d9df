"""Models whose weights stay compressed, and are decoded just before each use.

This file imports none of the others, to keep `import weightpack` quick.
"""

from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["gpu", "host", "cpu"]
