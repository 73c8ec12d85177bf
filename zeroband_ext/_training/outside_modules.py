"""The audit of modules outside the model: one that keeps moving may be trained by hand.

Averages and target networks move too, but follow the trained weights. A module that an optimizer
steps is left to `changes.ExtraOptimizer`.
"""

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from zeroband_ext._model import models, samples
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._training.coverage import follow, stored
from zeroband_ext._training.structure import Structure

# Once may be a load or a change of dtype.
MOVES_OF_A_TRAINED_MODULE = 2


@dataclass
class Seen:
    ids: list[int]
    sample: Tensor
    moves: int = 0
    settled: bool = False


def _local_parameters(module: nn.Module) -> list[LocalParameter]:
    named = models.names_in(module).items()
    eager = ((p, name) for p, name in named if p.requires_grad and not nn.parameter.is_lazy(p))
    return [LocalParameter(parameter, name, []) for parameter, name in eager]


class OutsideModules:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[nn.Module], Seen]] = {}
        self._looks = 0
        self._next_search = 4

    def find(self, structure: Structure) -> None:
        for module in models.outermost(models.live_instances(nn.Module, collect=False)):
            known = id(module) in self._seen and self._seen[id(module)][0]() is module
            own = [] if known else _local_parameters(module)
            if own and structure.parameters.keys().isdisjoint(each.parameter for each in own):
                seen = Seen([id(each.parameter) for each in own], samples.take(map(stored, own)))
                self._seen[id(module)] = weakref.ref(module), seen

    def excuse(self, tensors: Iterable[Tensor]) -> None:
        """An optimizer steps these."""
        ids = set(map(id, tensors))
        for _, seen in self._seen.values():
            seen.settled = seen.settled or not ids.isdisjoint(seen.ids)

    def look(self, structure: Structure, trained: Collection[LocalParameter]) -> list[Tensor]:
        """At a round. Returns the parameters that are being trained with no optimizer."""
        found = []
        for key, (reference, seen) in list(self._seen.items()):
            module = reference()
            own = [] if module is None or seen.settled else _local_parameters(module)
            if module is None or (own and [id(each.parameter) for each in own] != seen.ids):
                del self._seen[key]
                continue
            before, seen.sample = (
                seen.sample,
                samples.take(map(stored, own)) if own else seen.sample,
            )
            rows = [
                row for row, differs in enumerate(samples.differ(before, seen.sample)) if differs
            ]
            moved = [own[row] for row in rows]
            seen.moves += bool(moved)
            if moved and follow(moved, before[rows], trained):
                seen.settled = True
            elif seen.moves >= MOVES_OF_A_TRAINED_MODULE:
                seen.settled = True
                found += [each.parameter for each in moved]
        self._looks += 1
        if self._looks == self._next_search:  # It goes through the heap, so it gets ever rarer.
            self._next_search *= 4
            self.find(structure)
        return found
