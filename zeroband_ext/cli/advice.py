"""Which settings suit a model, a step time and a link."""

import math
import re
from dataclasses import dataclass

BYTES_PER_VALUE = {"int8": 260 / 256, "int4": 132 / 256}
DEFAULT_SYNC_EVERY = 30
# Beyond this H, halving the bytes costs less loss than waiting longer between rounds.
LONGEST_INT8_PERIOD = 100
MOST_OVERLAP = 5
TOLERATED_WAIT = 0.02
MARGIN = 1.25


@dataclass(frozen=True)
class Advice:
    codec: str
    sync_every: int
    fragments: int
    overlap: int
    round_seconds: float  # For the whole model.


def count_of(text: str) -> float:
    found = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e[0-9]{1,2})?) *([kmbgt]?)", text.strip().lower())
    if found is None or float(found[1]) == 0:
        raise ValueError(f"--parameters is {text!r}; it accepts a number such as 7e9, 350M or 1.3B")
    return float(found[1]) * {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}[found[2]]


def advise(
    parameters: float, step_seconds: float, bytes_per_second: float, round_trip: float
) -> Advice:
    """`bytes_per_second` is the rate at which an all-reduce gets through its input."""
    for codec, size in BYTES_PER_VALUE.items():
        transfer = parameters * size / bytes_per_second
        seconds = transfer + 2 * round_trip
        if seconds <= TOLERATED_WAIT * DEFAULT_SYNC_EVERY * step_seconds:
            return Advice(codec, DEFAULT_SYNC_EVERY, 1, 0, seconds)
        for fragments in (1, 2, 4, 8, 16):
            overlap = math.ceil(MARGIN * (transfer / fragments + 2 * round_trip) / step_seconds)
            if overlap <= MOST_OVERLAP:
                break
        period = fragments * max(overlap + 1, math.ceil(DEFAULT_SYNC_EVERY / fragments))
        advice = Advice(codec, period, fragments, overlap, seconds)
        if period <= LONGEST_INT8_PERIOD:
            break
    return advice
