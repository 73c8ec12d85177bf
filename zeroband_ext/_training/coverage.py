"""The audit's first question: does anything in the modules change that rounds do not cover?"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from zeroband_ext._config.log import first_of, log
from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import (
    PLAIN,
    EncodedLocalParameter,
    LocalParameter,
    local_of,
)
from zeroband_ext._model.models import names_in
from zeroband_ext._stacks import deepspeed
from zeroband_ext._training.structure import BARE_MARK, Structure

# Of a cosine between samples.
RESEMBLES = 0.5


def stored(local_parameter: LocalParameter) -> Tensor:
    """The values as the module or optimizer has them now, whatever copies were found."""
    if (shard := deepspeed.shard_of(local_parameter.parameter)) is not None:
        return shard.data
    if type(local_parameter) is LocalParameter and type(local_parameter.parameter) in PLAIN:
        return local_parameter.parameter
    return (
        local_of(local_parameter.parameter)
        if isinstance(local_parameter, EncodedLocalParameter)
        else local_parameter.own()
    )


def size_of(local_parameter: LocalParameter) -> int:
    """Over all ranks."""
    shapes = {shard.name: shard.shape for shard in local_parameter.shards}
    size = sum(map(math.prod, shapes.values())) or local_parameter.parameter.numel()
    return int(getattr(local_parameter.parameter, "ds_numel", size))


@dataclass
class Uncovered:
    # By hand, or behind hidden masters.
    trained: list[LocalParameter] = field(default_factory=list)
    # Frozen, as under a merged adapter.
    rewritten: list[LocalParameter] = field(default_factory=list)


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    return torch.cosine_similarity(a, b, dim=-1, eps=1e-20)


def follow(
    moved: Sequence[LocalParameter], before: Tensor, trained: Collection[LocalParameter]
) -> bool:
    """True for a teacher or a target network: most of it is near trained twins, or nears them."""
    twins = defaultdict(list)
    for each in trained:
        twins[each.parameter.shape].append(stored(each))
    twin_rows = {shape: samples.take(tensors) for shape, tensors in twins.items()}
    following, has_matrix = 0, False
    for local_parameter, old, new in zip(
        moved, before, samples.take(map(stored, moved)), strict=True
    ):
        if (rows := twin_rows.get(local_parameter.parameter.shape)) is not None:
            likeness = torch.maximum(_cosines(rows, new), _cosines(rows - old, new - old))
            if likeness.max() > RESEMBLES:
                following += size_of(local_parameter)
                has_matrix |= local_parameter.parameter.ndim > 1
    # A few vectors, such as a router's bias, may resemble others by chance.
    copy = has_matrix or 4 * following >= sum(map(size_of, trained))
    return copy and 2 * following > sum(map(size_of, moved))


class Coverage:
    def __init__(self) -> None:
        self._samples: dict[Tensor, Tensor] = {}
        self._with_gradient: set[Tensor] = set()
        self._followers: set[Tensor] = set()
        self._rewritten: set[Tensor] = set()
        self._kinds_seen: set[type] = set()

    def watch(
        self, structure: Structure, shared: Mapping[Tensor, LocalParameter], names: set[str]
    ) -> None:
        """`names` are those that any rank of the island shares."""
        covered = {
            p for p, each in structure.parameters.items() if p in shared or each.names & names
        }
        self.trained = [each for p, each in structure.parameters.items() if p in covered]
        bare = (
            h for root in structure.roots if not root.module for h in root.local_parameters.values()
        )
        self.others = [
            *(each for p, each in structure.parameters.items() if p not in covered),
            *(each for each in bare if each.parameter not in shared),
        ]
        rows = zip(self.others, samples.take(map(stored, self.others)), strict=True)
        self._samples = {h.parameter: self._samples.get(h.parameter, row) for h, row in rows}
        self._with_gradient &= self._samples.keys()
        self._followers &= self._samples.keys()
        self._rewritten &= self._samples.keys()
        self._unproven = [p for p in self._samples if p.requires_grad and p.is_leaf]

    def see_gradients(self) -> None:
        """After a backward pass. A teacher that was never frozen has none."""
        if self._unproven and (seen := [p for p in self._unproven if p.grad is not None]):
            self._with_gradient.update(seen)
            self._unproven = [p for p in self._unproven if p not in self._with_gradient]

    def resample(self, local_parameters: Sequence[LocalParameter]) -> None:
        rows = samples.take(map(stored, local_parameters))
        self._samples.update(zip((each.parameter for each in local_parameters), rows, strict=True))

    def see_other_module(self, module: nn.Module) -> None:
        """For a module outside the model, such as an average of it, that is being saved."""
        if type(module) in self._kinds_seen:
            return
        self._kinds_seen.add(type(module))
        named = ((p, n) for p, n in names_in(module).items() if not nn.parameter.is_lazy(p))
        own = [LocalParameter(parameter, name, []) for parameter, name in named]
        if own and follow(own, samples.take(map(stored, own)), self.trained):
            log.info(
                "the script's %s is a copy or an average of the trained weights. No round reaches "
                "it, so it stays this island's own",
                type(module).__name__,
            )

    def look(self) -> Uncovered:
        """What has moved since the last look."""
        others = [each for each in self.others if each.parameter not in self._followers]
        if not others:
            return Uncovered()
        before = torch.stack([self._samples[each.parameter] for each in others])
        self.resample(others)
        after = torch.stack([self._samples[each.parameter] for each in others])
        moved = [row for row, differs in enumerate(samples.differ(before, after)) if differs]
        rows = [row for row in moved if others[row].parameter not in self._with_gradient]
        unexplained = [others[row] for row in rows]
        if unexplained and follow(unexplained, before[rows], self.trained):
            self._followers.update(each.parameter for each in unexplained)
            log.info(
                "these follow the trained weights, as a teacher does, and stay this island's "
                "own: %s",
                first_of([each.name for each in unexplained]),
            )
        found = Uncovered()
        for local_parameter in (others[row] for row in moved):
            parameter = local_parameter.parameter
            if parameter in self._with_gradient or (
                parameter.requires_grad and parameter not in self._followers
            ):
                found.trained.append(local_parameter)
            elif parameter not in self._followers and not local_parameter.name.startswith(
                BARE_MARK
            ):
                found.rewritten.append(local_parameter)
                self._rewritten.add(parameter)
        return found

    def follows(self, parameter: Tensor) -> bool:
        return parameter in self._followers

    def has_been_rewritten(self, parameter: Tensor) -> bool:
        return parameter in self._rewritten

    def has_moved(self, frozen: LocalParameter) -> bool:
        """Since the last look."""
        before = self._samples.get(frozen.parameter)
        return before is not None and not samples.take([stored(frozen)])[0].equal(before)

    def rewritten_again(self) -> list[LocalParameter]:
        """Of the frozen weights that rounds average, those that have moved since the last look."""
        known = [each for each in self.others if each.parameter in self._rewritten]
        rows = zip(known, samples.take(map(stored, known)), strict=True)
        return [each for each, row in rows if not row.equal(self._samples[each.parameter])]
