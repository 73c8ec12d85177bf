"""The tensors of a round that has begun. The core's schedule keeps its counts."""

import time
from dataclasses import dataclass, field

from torch import Tensor

from zeroband_ext import _core


@dataclass
class RoundInFlight:
    """The core reads `host_tensors`, one for each slot of the fragment, until it is done."""

    host_tensors: list[Tensor | None]
    copied: bool
    work: _core.Work | None = None
    began: float = field(default_factory=time.monotonic)
