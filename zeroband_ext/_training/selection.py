"""Agrees among an island's ranks on which tensors of the structure go into rounds."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroband_ext._model.local_parameters import (
    EncodedLocalParameter,
    LocalParameter,
    has_memory,
    local_of,
)
from zeroband_ext._session.ranks import Ranks, distinct
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.structure import Structure

MOMENT = "the same optimizer step"


@dataclass
class Request:
    structure: Structure
    names: Collection[str]
    # Modules with none of these are secondary: a second network, or else a probe or a trial copy.
    primary: Collection[Tensor]
    optimized: Collection[Tensor]


@dataclass
class Selection:
    request: Request
    shapes: dict[str, list[int]]  # Of the requested names that the island has, on any rank.
    _optimized: set[str]

    def local_parameters(self, names: Collection[str]) -> list[LocalParameter]:
        """A rank that has a parameter, but leaves its steps to another rank, does not share it."""
        return [
            each
            for tensor, each in self.request.structure.local_parameters.items()
            if any(name in names for name in each.names)
            and (tensor in self.request.optimized or each.names.isdisjoint(self._optimized))
        ]


def check_shareable(local_parameter: LocalParameter) -> None:
    parameter = local_parameter.parameter
    if not parameter.is_floating_point() or parameter.layout != torch.strided:
        raise TypeError(
            f"zeroband trains dense, real floating-point parameters, and {local_parameter.name} is "
            f"{parameter.dtype}, {parameter.layout}. Keep complex weights as pairs of real ones, "
            "with torch.view_as_complex"
        )
    if parameter.is_meta:
        raise TypeError(f"parameter {local_parameter.name} is still on the meta device")
    try:
        readable = has_memory(local_parameter.own())
    except (RuntimeError, AssertionError, AttributeError):  # A subclass's operators may raise any.
        if not isinstance(local_parameter, EncodedLocalParameter):
            raise
        readable = False
    if not readable:
        kind = type(local_of(parameter)).__name__
        raise TypeError(f"the values of parameter {local_parameter.name}, a {kind}, cannot be read")


def _describe(request: Request) -> list[Any]:
    """The tensors that it has, and those that it has shards of. Under FSDP1 only these differ."""
    parts: list[dict[str, Any]] = [
        {"primary": {}, "secondary": {}, "optimized": []} for _ in range(2)
    ]
    family = []
    for root in request.structure.roots:
        primary = any(each in request.primary for each in root.local_parameters)
        family += [each.name for each in root.parameters.values()] if primary else []
        for tensor, local_parameter in root.local_parameters.items():
            if not any(name in request.names for name in local_parameter.names):
                continue
            check_shareable(local_parameter)
            has: dict[str, Any] = {local_parameter.name: None}
            holds: dict[str, Any] = {shard.name: shard.shape for shard in local_parameter.shards}
            for part, all_shapes in zip(parts, (has, holds), strict=True):
                shapes = {name: s for name, s in all_shapes.items() if name in request.names}
                part["primary" if primary else "secondary"].update(shapes)
                part["optimized"] += shapes if tensor in request.optimized else ()
    return [identify(family), *parts]


def _decide(ranks: Sequence[list[Any]]) -> list[Any]:
    # Where ranks have one model, what only some of them train beside it is those ranks' own.
    alike = len({family for family, *_ in ranks}) == 1
    private = alike and not all(has["secondary"] or holds["secondary"] for _, has, holds in ranks)
    parts = distinct(part for _, *both in ranks for part in both)
    shapes: dict[str, Any] = {}
    for part in parts:
        for name, shape in {**({} if private else part["secondary"]), **part["primary"]}.items():
            shapes[name] = shape or shapes.get(name)
    return [shapes, sorted({name for part in parts for name in part["optimized"]})]


def select(ranks: Ranks, make_request: Callable[[], Request]) -> Selection:
    """An error in any rank's request is raised on all of them."""
    made: list[Request] = []

    def describe() -> list[Any]:
        made.append(make_request())
        return _describe(made[0])

    shapes, optimized = ranks.agree_in_parts(MOMENT, describe, _decide)
    return Selection(made[0], shapes, set(optimized))
