"""Finds the copies of the weights that an optimizer, or a wrapper of one, keeps for itself.

A master is more exact than its parameter, and rounds to it. A slow copy stays near the parameter,
as Lookahead's and schedule-free's do. Either would undo a round that did not move it too.
"""

import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import LocalParameter, has_memory, is_encoded, local_of

MAX_DEPTH = 5
# A copy is nearer to the weights than this part of their norm.
NEAR = 0.5
# Under weight decay, or a loss that is the weights' own norm, these can resemble the weights.
MOMENTS = re.compile(r"exp_avg|momentum|grad|_sq|variance|velocity")

# Schedule-free's copy runs ahead of the weights, and pulls them as momentum would. Together with
# outer momentum that oscillates, so each round halves its lead.
SCHEDULE_FREE_LEAD_KEPT = 0.5

# Where a tensor was found, without the parameter or position that it belongs to.
Label = tuple[str, ...]
Found = tuple[Label, Tensor, Tensor | None]


def keeps_no_copy(optimizer: Optimizer) -> bool:
    """torch's own optimizers read the parameter at each step, and skip a missing gradient."""
    return type(optimizer).step.__module__.startswith(("torch.optim.", "torch.distributed.optim."))


def _tensors_in(value: Any, label: Label, owner: Tensor | None) -> Iterator[Found]:
    if isinstance(value, Tensor):
        yield label, value, owner
    elif len(label) >= MAX_DEPTH:
        return
    elif isinstance(value, dict):
        for key, inner in value.items():
            word = key if isinstance(key, str) and "." not in key else "*"
            yield from _tensors_in(inner, (*label, word), key if isinstance(key, Tensor) else owner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _tensors_in(inner, (*label, "*"), owner)


def _pair(
    found: Sequence[Found], local_parameters: Sequence[LocalParameter]
) -> list[tuple[LocalParameter, Tensor]]:
    """By the parameter that a tensor is filed under, by shape and order, or as a flat whole."""
    by_parameter = {each.parameter: each for each in local_parameters}
    by_shape: dict[torch.Size, list[LocalParameter]] = defaultdict(list)
    for local_parameter in local_parameters:
        by_shape[local_parameter.own().shape].append(local_parameter)
    sizes = [each.own().numel() for each in local_parameters]
    pairs = []
    for _, tensor, owner in found:
        local = local_of(tensor)
        if owner is not None:
            if owner in by_parameter and by_parameter[owner].own().shape == local.shape:
                pairs.append((by_parameter[owner], local))
        elif by_shape[local.shape]:
            pairs.append((by_shape[local.shape].pop(0), local))
        elif local.shape == (sum(sizes),) and local.is_contiguous():
            parts = zip(local_parameters, local.split(sizes), strict=True)
            pairs += [
                (local_parameter, part.view(local_parameter.own().shape))
                for local_parameter, part in parts
            ]
    return pairs


def _kind_of(pairs: Sequence[tuple[LocalParameter, Tensor]]) -> str | None:
    """All the tensors under one label are judged together: a bias may well be all zeros."""
    weights = samples.take(local_parameter.own() for local_parameter, _ in pairs)
    copies = samples.take(copy for _, copy in pairs)
    if not weights.any() or (weights - copies).norm() > NEAR * weights.norm():
        return None
    dtypes = {(local_parameter.own().dtype, copy.dtype) for local_parameter, copy in pairs}
    narrow = [own for own, copy in dtypes if copy.itemsize > own.itemsize]
    if narrow and torch.allclose(weights, copies, torch.finfo(narrow[0]).eps, 1e-7):
        return "master"
    return "slow"


class Copies:
    def __init__(self) -> None:
        # For each optimizer that has stepped, the wrappers whose own `step` called it.
        self._wrappers: weakref.WeakKeyDictionary[Optimizer, list[weakref.ref[Any]]]
        self._wrappers = weakref.WeakKeyDictionary()
        self._kinds: dict[Label, str] = {}

    def watch(self, optimizer: Optimizer, wrappers: Sequence[Any]) -> None:
        outside = (each for each in wrappers if not isinstance(each, nn.Module | type))
        self._wrappers[optimizer] = [weakref.ref(w) for w in outside if hasattr(w, "__weakref__")]

    @property
    def wrapped(self) -> bool:
        """True if a wrapper's `step` may change the weights after an optimizer's."""
        return any(self._wrappers.values())

    def _search(self, optimizer: Optimizer, own: Sequence[LocalParameter]) -> Iterator[Found]:
        keepers = [each() for each in self._wrappers[optimizer]]
        if not keeps_no_copy(optimizer):
            keepers.append(optimizer)
            for local_parameter in own:
                yield from _tensors_in(
                    vars(local_parameter.parameter), ("parameter",), local_parameter.parameter
                )
        elif keepers:  # A wrapper may file its copies in the optimizer's state or groups.
            keepers.append(optimizer)
        for keeper in keepers:
            if hasattr(keeper, "__dict__"):
                yield from _tensors_in(vars(keeper), (type(keeper).__name__,), None)

    def find(self, local_parameters: Mapping[Tensor, LocalParameter]) -> None:
        """Sets each parameter's `master` and `slow`. An optimizer may replace them at any step."""
        for local_parameter in local_parameters.values():
            local_parameter.master, local_parameter.slow = None, []
        seen: set[int] | None = None
        for optimizer, wrappers in list(self._wrappers.items()):
            if keeps_no_copy(optimizer) and not wrappers:
                continue
            if seen is None:
                seen = {each.own().data_ptr() for each in local_parameters.values()}
            held = (each for group in optimizer.param_groups for each in group["params"])
            own = [local_parameters[each] for each in held if each in local_parameters]
            by_label: dict[Label, list[Found]] = defaultdict(list)
            for found in self._search(optimizer, own):
                if (
                    _may_be_copy(*found[:2])
                    and (address := local_of(found[1]).data_ptr()) not in seen
                ):
                    seen.add(address)
                    by_label[found[0]].append(found)
            schedule_free = all(callable(getattr(optimizer, m, None)) for m in ("train", "eval"))
            for local_parameter in own if schedule_free else ():
                local_parameter.lead_kept = SCHEDULE_FREE_LEAD_KEPT
            for label, all_found in by_label.items():
                if schedule_free and label[-1] == "z":  # It may lead by more than NEAR.
                    self._kinds.setdefault(label, "slow")
                self._assign(label, _pair(all_found, own))

    def _assign(self, label: Label, pairs: Sequence[tuple[LocalParameter, Tensor]]) -> None:
        if pairs and label not in self._kinds and (kind := _kind_of(pairs)):
            self._kinds[label] = kind
        for local_parameter, copy in pairs if label in self._kinds else ():
            if self._kinds[label] == "master" and local_parameter.master is None:
                local_parameter.master = copy
            else:
                local_parameter.slow.append(copy)


def _may_be_copy(label: Label, tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
        return False
    if any(MOMENTS.search(word) for word in label[1:]):
        return False
    return has_memory(local := local_of(tensor)) and not is_encoded(local)
