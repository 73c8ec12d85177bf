"""State that rounds do not train: buffers, rewritten frozen weights, an optimizer's slow weights.

Islands take its plain mean after a round, in a call of its own. It has no anchor and no momentum,
so a checkpoint needs nothing more for it. Buffers take part only under ZEROBAND_BUFFERS=shared.

Where no island waits for a round, none waits for this call either: buffers are moved to their mean
when the next round lands, and keep what has changed in them since they were sent.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import first_of, log
from zeroband_ext._config.settings import Settings
from zeroband_ext._model.local_parameters import (
    EncodedLocalParameter,
    LocalParameter,
    Shard,
    has_memory,
    local_parameter_of,
)
from zeroband_ext._session.ranks import distinct
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import staging
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import PAIRED_SUFFIX
from zeroband_ext._training.notes import differing, said_by, said_in
from zeroband_ext._training.structure import Structure

VALUES_PER_CALL = 1 << 24
DIGESTED_AT_ONCE = 1 << 20
NAMED_BUFFERS = 6
UNIT_TOLERANCE = 1e-5
# A weight that counts only where no other is given.
NEGLIGIBLE = 2.0**-200

Shapes = dict[str, list[int]]


def _is_plain(local_parameter: LocalParameter) -> bool:
    if isinstance(local_parameter, EncodedLocalParameter) or not local_parameter.shards:
        return False
    return has_memory(local := local_parameter.own()) and not (
        local.is_complex() or local.is_quantized
    )


def _has_no_mean(name: str, values: Tensor) -> bool:
    """A pruning mask, or a unit vector as of spectral norm, whose sign is arbitrary.

    Islands need not agree on the answer: all take the same sum.
    """
    if not values.is_floating_point() or values.numel() < 2:
        return False
    if name.endswith("_mask") and bool(((values == 0) | (values == 1)).all()):
        return True
    tolerance = max(UNIT_TOLERANCE, torch.finfo(values.dtype).eps)
    return values.squeeze().dim() == 1 and abs(float(values.float().norm()) - 1) < tolerance


def _digest(local: Tensor) -> int:
    """It depends on each value's position, or permutations would all look alike."""
    total = 0
    for part in local.reshape(-1).split(DIGESTED_AT_ONCE):
        bits = part.double().view(torch.int64) if part.is_floating_point() else part.long()
        odd = torch.arange(1, 2 * len(part), 2, device=part.device)
        total = (total * 31 + int(((bits ^ (bits >> 29)) * odd).sum())) % 2**61
    return total


def _box(shard: Shard) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(shard.offset, shard.size, strict=True))


def _moved(now: Tensor, sent: Tensor, mean: Tensor) -> Tensor:
    """A variance or a count must not turn negative because it has fallen meanwhile."""
    moved = now + (mean - sent)
    return torch.where((moved <= 0) & (now > 0) & (mean > 0), torch.minimum(now, mean), moved)


def _batches(shapes: Shapes) -> Iterator[Shapes]:
    batch: Shapes = {}
    values = 0
    for key, shape in sorted(shapes.items()):
        if batch and values + math.prod(shape) > VALUES_PER_CALL:
            yield batch
            batch, values = {}, 0
        batch[key] = shape
        values += math.prod(shape)
    if batch:
        yield batch


class Averages:
    def __init__(self, session: Session, settings: Settings, schedule: _core.Schedule) -> None:
        self._session = session
        self._settings = settings
        self._schedule = schedule
        self._pending: list[Callable[[], None]] = []
        self._checksums: dict[str, int] = {}
        self._differing: set[str] = set()
        self._all: Shapes = {}  # Of the island's buffers, on any rank.
        self._rewritten: Shapes = {}  # The frozen weights that have ever been averaged.
        self._final: list[tuple[str, Tensor]] = []
        self._suffix = ""
        self.newcomer = False  # This island has taken the run's weights, but not yet its buffers.

    @property
    def shares_buffers(self) -> bool:
        settings = self._settings
        as_before = self._schedule.pinned and "buffers" not in settings.given
        return settings.buffers == "shared" and not as_before

    def watch(self, structure: Structure, shared: Mapping[Tensor, LocalParameter]) -> None:
        self._structure, self._trained = structure, shared

    def slow_copies(self) -> list[LocalParameter]:
        copies = []
        for local_parameter in self._trained.values():
            for number, copy in enumerate(local_parameter.slow):
                shards = [replace(p, name=f"{p.name}/slow{number}") for p in local_parameter.shards]
                copies.append(LocalParameter(copy, f"{local_parameter.name}/slow{number}", shards))
        return copies

    def agree_on_buffers(self, paired: bool) -> None:
        """Where the ranks' weights are paired rank with rank, so is this state."""
        ranks = self._session.ranks
        self._suffix = f"{PAIRED_SUFFIX}{ranks.rank}" if paired else ""
        if self._settings.buffers == "shared":
            self._all = ranks.agree(
                "the same optimizer step",
                lambda: self._shapes(list(self._buffers().values())),
                lambda shares: {k: shape for each in distinct(shares) for k, shape in each.items()},
            )

    def _buffers(self) -> dict[str, LocalParameter]:
        found = self._structure.buffers().items()
        eager = ((name, b) for name, b in found if not torch.nn.parameter.is_lazy(b))
        local_parameters = (
            local_parameter_of(b, name) for name, b in eager if name not in self._differing
        )
        return {each.name: each for each in local_parameters if _is_plain(each)}

    def _shapes(self, local_parameters: Sequence[LocalParameter]) -> Shapes:
        return {
            p.name + self._suffix: list(p.shape) for each in local_parameters for p in each.shards
        }

    def _changed_buffers(self) -> dict[str, LocalParameter]:
        """By their whole values: a sample would miss the few rows that change in a large table."""
        buffers, before = self._buffers(), self._checksums
        self._checksums = {name: _digest(each.own()) for name, each in buffers.items()}
        return {n: each for n, each in buffers.items() if before.get(n) != self._checksums[n]}

    def note(self, rewritten: Sequence[LocalParameter], levelled: Sequence[LocalParameter]) -> Json:
        # A tuned run may have many rounds in a period, and buffers go with the first.
        due = not self._settings.tuned or self._schedule.fragments[0] == 0
        changed = self._changed_buffers() if due else {}
        moved = self._shapes([h for h in rewritten if _is_plain(h) and h.own().is_floating_point()])
        if new := sorted(moved.keys() - self._rewritten.keys()):
            log.info(
                "frozen tensors have been rewritten, and rounds take the islands' mean: %s",
                first_of(new),
            )
        self._rewritten.update(moved)
        moved |= self._shapes(levelled)
        if self.shares_buffers:
            moved |= self._shapes([h for h in changed.values() if h.own().is_floating_point()])
            checksums = {}
        else:
            checksums = {n: [h.own().numel(), self._checksums[n]] for n, h in changed.items()}
        said = {"moved": moved, "rewritten": self._rewritten, "buffers": checksums}
        return {key: value for key, value in {**said, "new": self.newcomer}.items() if value}

    def start(self, first: str) -> None:
        """At the start of a run, all take the buffers of the island whose weights they took."""
        own = first == self._session.name
        if self.shares_buffers:
            self._average(self._all, float(own), gives_whole=own, takes_whole=True)

    def after_round(self, outcome: Json) -> list[LocalParameter]:
        """Returns the weights that it has written to."""
        while self._pending:
            self._pending.pop(0)()
        self._warn_of_differences(outcome)
        contributors = outcome["contributors"]
        # A `sync()` straight after a round has no steps to weigh by.
        idle = not any(each["weight"] for each in contributors)
        # What a bad update has done to an island's buffers cannot be clipped.
        sound = (c for c in contributors if c["scale"] == 1 and not said_by(c, "new"))
        # The buffers of an island that has just taken the run's weights belong to older ones.
        holders = [c["id"] for c in contributors if not c["adopted"]]
        weights = {
            c["id"]: c["weight"] or (idle and (c["id"] in holders or not holders)) for c in sound
        }
        givers = [island for island, weight in weights.items() if weight]
        if not givers:
            return []
        shapes = {key: shape for each in said_in(outcome, "moved") for key, shape in each.items()}
        ever = {key: shape for each in said_in(outcome, "rewritten") for key, shape in each.items()}
        self._rewritten.update(ever)
        if len(givers) < len(contributors):
            shapes |= (self._all if self.shares_buffers else {}) | ever
        weight = weights.get(self._session.id, 0)
        self.newcomer = False
        if len(contributors) == 1:
            return []
        first = givers[0] == self._session.id
        lands_freely = bool(outcome["plan"] and outcome["plan"]["most_overlap"])
        gathers = self._schedule.version.end or any(said_in(outcome, "gathers"))
        later = lands_freely and weight and not gathers and shapes.keys() <= self._all.keys()
        return self._average(shapes, weight, first, takes_whole=not weight, later=bool(later))

    def _average(
        self,
        shapes: Shapes,
        weight: float,
        gives_whole: bool,
        takes_whole: bool,
        later: bool = False,
    ) -> list[LocalParameter]:
        """Whole numbers have no mean, so one island gives them, to those that are to take them."""
        if not shapes:
            return []
        frozen = (h for p, h in self._structure.parameters.items() if p not in self._trained)
        backed = self._structure.masters.backed
        parameters = [*(h for h in frozen if h.parameter not in backed), *self._trained.values()]
        own: dict[str, list[tuple[LocalParameter, Shard]]] = defaultdict(list)
        buffers = self._buffers().values()
        picked = {each for each in buffers if _has_no_mean(each.name, each.own())}
        for local_parameter in (*parameters, *buffers, *self.slow_copies()):
            for shard in local_parameter.shards:
                key = shard.name + self._suffix
                if shapes.get(key) == list(shard.shape) and _is_plain(local_parameter):
                    own[key].append((local_parameter, shard))
        for batch in _batches(shapes):
            self._exchange(batch, own, picked, (weight, float(gives_whole)), takes_whole, later)
        if self.shares_buffers and not later:
            self._changed_buffers()
        written = {local_parameter for pairs in own.values() for local_parameter, _ in pairs}
        return [each for each in parameters if each in written]

    def _exchange(
        self,
        batch: Shapes,
        own: Mapping[str, list[tuple[LocalParameter, Shard]]],
        picked: Collection[LocalParameter],
        weights: tuple[float, float],
        takes_whole: bool,
        later: bool,
    ) -> None:
        """Of the `picked` buffers, all take the values of one rank."""
        sizes = [math.prod(shape) for shape in batch.values()]
        memory = _core.Buffer(8 * (sum(sizes) + len(sizes)))
        *sums, totals = (
            torch.frombuffer(memory, dtype=torch.float64).zero_().split([*sizes, len(sizes)])
        )
        parts = [
            (local_parameter, shard, values.view(shard.shape)[_box(shard)], totals[index])
            for index, (key, values) in enumerate(zip(batch, sums, strict=True))
            for local_parameter, shard in own.get(key, ())
        ]
        for local_parameter, shard, values, total in parts:
            weight = weights[0 if local_parameter.own().is_floating_point() else 1]
            if local_parameter in picked:
                weight = weights[1] * (NEGLIGIBLE if self._session.ranks.rank else 1)
            # An island counts once, whether its ranks hold replicas or shards.
            share = (
                sum(each.count for each in local_parameter.shards)
                / local_parameter.parameter.numel()
            )
            if weight := weight / (self._session.ranks.size * min(share, 1)):
                local = staging.values_of(local_parameter.own(), shard).cpu().double()
                if local_parameter.whole and not local.isfinite().all():
                    continue
                values += weight * local.view(shard.size)
                total += weight * shard.count / math.prod(shard.shape)
        sent = [
            staging.values_of(each.own(), shard).clone() if later and each not in picked else None
            for each, shard, *_ in parts
        ]
        purpose, has_begun = (
            f"the mean of buffers {identify(batch):x}",
            self._schedule.version.step > 0,
        )
        work = self._session.begin_sum(purpose, memory, excuses=has_begun)

        def take_means() -> None:
            self._session.wait(work)
            for (local_parameter, shard, values, total), then in zip(parts, sent, strict=True):
                local = local_parameter.own()
                wanted = local.is_floating_point() or takes_whole
                if total <= 0 or not wanted or local_parameter.resized:
                    continue
                mean = (values / total).flatten()
                if then is not None:
                    now = staging.values_of(local, shard).cpu().double()
                    mean = _moved(now, then.cpu().double(), mean)
                exact = mean if local.is_floating_point() else mean.round()
                staging.write(local, shard, exact.to(local.dtype))

        if later:
            self._pending.append(take_means)
        else:
            take_means()

    def _warn_of_differences(self, outcome: Json) -> None:
        if names := sorted(differing(outcome, "buffers") - self._differing):
            self._differing.update(names)
            more = len(names) - NAMED_BUFFERS
            log.warning(
                "these buffers differ between the islands, and stay each island's own: %s%s. If "
                "the weights depend on them, as on a codebook, set ZEROBAND_BUFFERS=shared",
                ", ".join(names[:NAMED_BUFFERS]),
                f" and {more} more" if more > 0 else "",
            )

    def _kept_at_the_end(self) -> dict[str, LocalParameter]:
        buffers = self._buffers() if self.shares_buffers else {}
        return buffers | {each.name: each for each in self.slow_copies()}

    def keep_final(self) -> None:
        """Forward passes and steps go on changing these after the run's end."""
        self._final = [(name, each.own().clone()) for name, each in self._kept_at_the_end().items()]

    def restore_final(self) -> None:
        kept = self._kept_at_the_end() if self._final else {}
        for name, values in self._final:
            if name in kept and kept[name].own().shape == values.shape:
                kept[name].own().copy_(values)
