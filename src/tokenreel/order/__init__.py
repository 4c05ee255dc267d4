"""Which row comes where: integer arithmetic, no I/O."""

from typing import Literal

# Here, so that declaring the settings does not import numpy.
EpochEnd = Literal["partial", "drop", "carry"]
