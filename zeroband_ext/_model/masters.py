"""Finds the module parameters behind an optimizer's own tensors: masters and flat partitions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import (
    LocalParameter,
    has_memory,
    is_wrapper,
    local_of,
    shards_of,
)

COMPARED_FIRST = 4


@dataclass(frozen=True)
class Part:
    """Which values of a parameter a partition holds, and who holds the rest."""

    shape: tuple[int, ...]
    begin: int  # In the flattened parameter.
    first_rank: int  # Of the ranks among which it is divided.
    values: Callable[[], Tensor]  # The module's own copy of just these values.


@dataclass(frozen=True)
class Span:
    """`count` values of a master, from `start`, stand for a module's parameter or a part of it."""

    parameter: Tensor
    start: int
    count: int
    part: Part | None = None

    def values(self) -> Tensor:
        return self.part.values() if self.part else local_of(self.parameter)


@dataclass
class Masters:
    spans: dict[Tensor, list[Span]] = field(default_factory=dict)
    # With the parameters that only other ranks have parts of.
    backed: set[Tensor] = field(default_factory=set)
    # Collectives that carry each rank's part to the modules of the others.
    gathers: list[Callable[[], None]] = field(default_factory=list)

    def add(self, master: Tensor, spans: list[Span]) -> None:
        self.spans[master] = spans
        self.backed.update(span.parameter for span in spans)


@dataclass(eq=False)
class MasterLocalParameter(LocalParameter):
    spans: list[Span] = field(default_factory=list)

    def publish(self, local: Tensor) -> None:
        super().publish(local)
        flat = local.reshape(-1)
        for span in self.spans:
            values = span.values()
            if values.numel() == span.count and has_memory(values):
                values.copy_(flat[span.start : span.start + span.count].view(values.shape))

    @property
    def resized(self) -> bool:
        return super().resized or any(s.values().numel() != s.count for s in self.spans)

    @property
    def model_dtype(self) -> torch.dtype:
        return self.spans[0].parameter.dtype if self.spans else self.parameter.dtype


def local_parameter_for(
    master: Tensor, spans: list[Span], parameters: Mapping[Tensor, LocalParameter]
) -> MasterLocalParameter:
    """Its shards bear the names of the module's parameters, so any other island can pair them."""
    local_parameter = MasterLocalParameter(master, "", [], spans=spans)
    for span in spans:
        own, part = parameters[span.parameter], span.part
        local_parameter.name = local_parameter.name or own.name
        if part is None:
            local_parameter.shards += [
                replace(each, start=each.start + span.start) for each in own.shards
            ]
            local_parameter.partners, local_parameter.likely_partners = (
                own.partners,
                own.likely_partners,
            )
        else:
            local_parameter.shards += shards_of(
                own.name, part.shape, part.begin, span.count, span.start
            )
            local_parameter.partners = [part.first_rank]
    return local_parameter


def _by_storage(master: Tensor, candidates: Sequence[Tensor]) -> list[Span]:
    """Parameters that are views of the master, if they fill nearly all of it."""
    flat, spans = local_of(master), []
    for parameter in candidates:
        values = local_of(parameter)
        start, rest = divmod(values.data_ptr() - flat.data_ptr(), flat.itemsize)
        alike = (values.dtype, values.device) == (flat.dtype, flat.device) and rest == 0
        if alike and values.is_contiguous() and 0 <= start <= flat.numel() - values.numel():
            spans.append(Span(parameter, start, values.numel()))
    spans.sort(key=lambda span: span.start)
    ends = [0, *(span.start + span.count for span in spans)]
    starts = [*(span.start for span in spans), flat.numel()]
    gaps = [flat.reshape(-1)[end:start] for end, start in zip(ends, starts, strict=True)]
    overlap = any(end > start for end, start in zip(ends, starts, strict=True))
    return [] if not spans or overlap or any(gap.any() for gap in gaps) else spans


def _same_gradient(master: Tensor, span: Span) -> bool:
    """True unless both have gradients, which point different ways. Scaling keeps the direction."""
    if master.grad is None or span.parameter.grad is None:
        return True
    theirs = local_of(master.grad).reshape(-1)[span.start : span.start + span.count]
    a, b = samples.take([theirs, local_of(span.parameter.grad)]).double()
    return bool(a @ b >= 0.99 * a.norm() * b.norm())


class _ByValue:
    """Matches a master with parameters to which it rounds, laid end to end."""

    def __init__(self, candidates: Sequence[Tensor]) -> None:
        self._order = {each: position for position, each in enumerate(candidates)}
        self._by_head: dict[tuple[torch.dtype, int], dict[tuple[float, ...], list[Tensor]]]
        self._by_head = defaultdict(lambda: defaultdict(list))
        self._taken: set[Tensor] = set()
        for each in candidates:
            head = local_of(each).reshape(-1)[:COMPARED_FIRST]
            self._by_head[head.dtype, len(head)][tuple(head.tolist())].append(each)

    def _matches(self, master: Tensor, start: int) -> Iterator[Span]:
        flat = local_of(master).reshape(-1)[start:]
        alike = [
            each
            for (dtype, length), heads in self._by_head.items()
            for each in heads.get(tuple(flat[:length].to(dtype).tolist()), ())
            # With one dtype and no gradient, it may as well be the tensor that this was made from.
            if each not in self._taken and (dtype != flat.dtype or each.grad is not None)
        ]
        for each in sorted(alike, key=lambda p: (p.shape != master.shape, self._order[p])):
            values = local_of(each).reshape(-1)
            if torch.equal(flat[: len(values)].to(values), values):
                yield Span(each, start, len(values))

    def match(self, master: Tensor) -> list[Span]:
        flat, spans, start = local_of(master).reshape(-1), [], 0
        while start < len(flat):
            span = next(
                (s for s in self._matches(master, start) if _same_gradient(master, s)), None
            )
            if span is None:
                break
            spans.append(span)
            self._taken.add(span.parameter)
            start += span.count
        if flat[start:].any():  # What is left may only be padding.
            self._taken.difference_update(span.parameter for span in spans)
            return []
        return spans


def _is_plain(tensor: Tensor) -> bool:
    local = local_of(tensor)
    readable = has_memory(local) and not is_wrapper(local)
    return readable and local.is_floating_point() and local.numel() > 0


def match(found: Masters, tensors: Sequence[Tensor], candidates: Sequence[Tensor]) -> None:
    """Adds what general rules show. `candidates` are parameters that no optimizer holds."""
    unknown = dict.fromkeys(each for each in tensors if each not in found.spans)
    for parameter in candidates:
        for value in vars(parameter).values():  # As Megatron's `main_param`.
            named = isinstance(value, Tensor) and value in unknown and parameter not in found.backed
            if named and value.shape == parameter.shape and value not in found.spans:
                found.add(value, [Span(parameter, 0, local_of(parameter).numel())])
    masters = [each for each in unknown if each not in found.spans and _is_plain(each)]
    candidates = [each for each in candidates if each not in found.backed and _is_plain(each)]
    if not masters:
        return
    stored = defaultdict(list)
    for each in candidates:
        stored[local_of(each).untyped_storage().data_ptr()].append(each)
    for master in masters:
        if spans := _by_storage(master, stored[local_of(master).untyped_storage().data_ptr()]):
            found.add(master, spans)
    free = [each for each in candidates if each not in found.backed]
    by_value = _ByValue(sorted(free, key=lambda each: each.grad is None))
    guesses = {each: by_value.match(each) for each in masters if each not in found.spans}
    # Zeros match any bias, so constants count only beside a match that is no coincidence.
    values = (span.values() for spans in guesses.values() for span in spans)
    if any(each.min() != each.max() for each in values):
        for master, spans in guesses.items():
            if spans:
                found.add(master, spans)
