"""In ddp and dpu modes every island steps with one island's learning rates, to stay identical."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._config.log import log, printable
from zeroband_ext._session.session import Json
from zeroband_ext._training.notes import notes_of

# As for the norm of an update with two islands: times the other's, and times the largest so far.
OUTLIER_RATIO = 10

RatesByGroup = list[list[Json]]  # For each optimizer.


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, Tensor) else value


def _rates_of(group: Mapping[str, Any]) -> Json:
    """The learning rate, and whatever else a schedule may change."""
    names = ("lr", "momentum", "betas", "weight_decay")
    return {name: _plain(group[name]) for name in names if name in group}


def _largest(rates: RatesByGroup) -> float:
    given = (group.get("lr") for groups in rates for group in groups)
    return max((each for each in given if isinstance(each, int | float)), default=0)


def _is_sane(group: Json) -> bool:
    lr, decay = (group.get(name) or 0 for name in ("lr", "weight_decay"))
    factors = [group.get("momentum") or 0, *(group.get("betas") or ())]
    if not all(isinstance(each, int | float) for each in (lr, decay, *factors)):
        return True
    return 0 <= lr < math.inf and 0 <= lr * decay < 1 and all(0 <= each <= 1 for each in factors)


class Rates:
    def __init__(self) -> None:
        self._chosen: RatesByGroup = []
        self._peak = 0.0
        self._overruling = False

    def note(self, optimizers: Sequence[Optimizer], steps: int) -> Json:
        """The peak travels too: all islands must choose alike, whenever they have joined."""
        rates = [list(map(_rates_of, each.param_groups)) for each in optimizers]
        return {"rates": rates, "peak_rate": self._peak, "own_steps": steps}

    def choose(self, outcome: Json) -> None:
        """The leading island's, unless they would wreck the model on all at once."""
        notes = ((each["name"], notes_of(each)[0]) for each in outcome["contributors"])
        offers = {name: note for name, note in notes if "rates" in note}
        if not offers:
            self._chosen = []
            return
        # Its schedule has come furthest. Among equals this is the longest-serving.
        leader = max(offers, key=lambda name: offers[name].get("own_steps", 0))
        largest = {
            name: _largest(note["rates"])
            for name, note in offers.items()
            if all(_is_sane(group) for groups in note["rates"] for group in groups)
        }
        peak = max(note.get("peak_rate", 0) for note in offers.values())
        source = leader
        if largest:
            median = sorted(largest, key=largest.__getitem__)[(len(largest) - 1) // 2]
            limit = OUTLIER_RATIO * max(peak, largest[median]) if peak > 0 else math.inf
            source = leader if leader in largest and largest[leader] <= limit else median
        if source != leader and not self._overruling:
            fault = f"the rates of {leader} are out of range"
            if leader in largest:
                fault = f"the learning rate of {leader} has jumped to {largest[leader]:g}"
            log.warning("%s, so the run takes the rates of %s", printable(fault), printable(source))
        self._chosen, self._peak = offers[source]["rates"], max(peak, largest.get(source, 0))
        self._overruling = source != leader

    def impose(self, optimizer: Optimizer, position: int) -> Callable[[], None]:
        """Gives the chosen rates to the optimizer at that position. Returns how to undo that."""
        own = [(group, dict(group)) for group in optimizer.param_groups]
        theirs = self._chosen[position] if position < len(self._chosen) else []
        changed = []
        for (group, before), rates in zip(own, theirs, strict=False):
            for name, value in _rates_of(before).items():
                new: Any = rates.get(name, value)
                if new != value:
                    changed.append((group, name, before[name]))
                    if isinstance(before[name], Tensor):
                        new = torch.full_like(before[name], new)
                    group[name] = tuple(new) if isinstance(new, list) else new

        def undo() -> None:
            for group, name, value in changed:
                group[name] = value

        return undo
