"""The tensors of a round that has begun. The core's schedule keeps its counts."""

import time
from dataclasses import dataclass, field

from torch import Tensor

from zeroband_ext import _core

# One for each of the rank's slots, or None for those that are not in the round.
Arrays = list[Tensor | None]


@dataclass
class RoundInFlight:
    sent: Arrays  # On the host. The core reads them until it is done.
    # Where the core writes what the script needs: the new weights, their change, or a mean.
    received: Arrays = field(default_factory=list)
    overlapped: bool = False
    staged: bool = False  # Other sharers have a part in `sent`.
    work: _core.Work | None = None
    began_at_step: int = 0
    question: int = 0  # The latest, of whether to land it: see landing.py.
    began: float = field(default_factory=time.monotonic)
