"""Sorts the tensors that an optimizer shows into the model's and the rest, once for each kind."""

import itertools
import weakref
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from zeroband_ext import _core
from zeroband_ext._training.copies import keeps_no_copy
from zeroband_ext._training.trainer import Trainer

MAX_KINDS = 4096  # For one optimizer. DeepSpeed has one for each part of its partition.


@dataclass(eq=False)
class Turn:
    """One kind of call: an optimizer, with the tensors that it shows."""

    key: int  # The optimizer's.
    tensors: list[Tensor]
    trusted: bool
    is_new: bool = True
    version: int = -1  # Of the trainer, when the rest was filled in.
    ids: frozenset[int] = frozenset()  # Of those that are the model's.
    unshared: list[Tensor] = field(default_factory=list)  # Of the model's, those not in rounds.


class Turns:
    def __init__(self) -> None:
        self._keys: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._next_key = itertools.count()
        self._kinds: weakref.WeakKeyDictionary[Optimizer, dict[tuple[int, ...], Turn]]
        self._kinds = weakref.WeakKeyDictionary()
        self._latest: weakref.WeakKeyDictionary[Optimizer, Turn] = weakref.WeakKeyDictionary()

    def key_of(self, optimizer: Optimizer) -> int:
        if optimizer not in self._keys:
            self._keys[optimizer] = next(self._next_key)
        return self._keys[optimizer]

    def knows(self, optimizer: Optimizer) -> bool:
        return optimizer in self._keys

    def live_keys(self) -> set[int]:
        return set(self._keys.values())

    def forget(self) -> None:
        self._kinds.clear()
        self._latest.clear()

    def of(self, optimizer: Optimizer) -> Turn:
        groups = optimizer.param_groups
        shown = groups[0]["params"] if len(groups) == 1 else None
        if not isinstance(shown, list):
            shown = list(itertools.chain.from_iterable(each["params"] for each in groups))
        latest = self._latest.get(optimizer)
        if latest and _core.same_objects(shown, latest.tensors):
            return latest
        ids = tuple(map(id, shown))
        kinds = self._kinds.get(optimizer)
        if kinds is None or len(kinds) > MAX_KINDS:
            kinds = self._kinds[optimizer] = {}
        turn = kinds.get(ids)
        if turn is None:
            if not any(each.ids for each in kinds.values()):
                kinds.clear()  # The tensors that an extra optimizer had before are not kept alive.
            turn = kinds[ids] = Turn(self.key_of(optimizer), list(shown), keeps_no_copy(optimizer))
        self._latest[optimizer] = turn
        return turn


def sort(turn: Turn, trainer: Trainer) -> None:
    """The first look at a turn may find that the modules have changed."""
    known = trainer.structure.trainable
    unknown = [each for each in turn.tensors if each not in known]
    if turn.is_new and len(unknown) < len(turn.tensors):
        if unknown or trainer.structure.changed():
            trainer.revisions.resurvey(unknown)
    elif turn.is_new and any(isinstance(each, nn.Parameter) for each in unknown):
        structure = trainer.structure
        if not structure.abandoned and structure.changed():
            trainer.revisions.resurvey()
    known, local = trainer.structure.trainable, trainer.changes.local
    own = [each for each in turn.tensors if each in known]
    stale = {
        each
        for each in own
        if each in trainer.local_parameters and trainer.local_parameters[each].resized
    }
    turn.ids, turn.version = frozenset(map(id, own)), trainer.structure_serial
    turn.unshared = [
        each
        for each in own
        if (each not in trainer.local_parameters or each in stale)
        and not known[each].names <= local
    ]
