"""What the tuner would choose for a model, a step time and a link."""

import json
import re
from dataclasses import dataclass

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._training.policy import policy_of


@dataclass(frozen=True)
class Advice:
    codec: str
    sync_every: int
    fragments: int
    overlap: int
    round_seconds: float  # For the whole model, in int8.


def count_of(text: str) -> float:
    found = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e[0-9]{1,2})?) *([kmbgt]?)", text.strip().lower())
    if found is None or float(found[1]) == 0:
        raise ValueError(f"--parameters is {text!r}; it accepts a number such as 7e9, 350M or 1.3B")
    return float(found[1]) * {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}[found[2]]


def advise(
    parameters: float,
    step_seconds: float,
    bytes_per_second: float,
    round_trip: float,
    sites: int = 2,
) -> Advice:
    """`bytes_per_second` is what each site sends in an all-reduce."""
    measured = {
        "values": parameters,
        "islands": sites,
        "seconds_per_byte": 1 / bytes_per_second,
        "round_trip": round_trip,
        "pace": step_seconds,
        "slowest_pace": step_seconds,
    }
    text, seconds = _core.advise(json.dumps(policy_of(Settings(tune="auto"))), json.dumps(measured))
    choice = json.loads(text)
    return Advice(
        choice["codec_up"], choice["period"], choice["rounds"], choice["overlap"], seconds
    )
