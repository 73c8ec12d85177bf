"""Numbers by which islands tell whether they start alike: weights, frozen weights, generators."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroband_ext._island import Json
from zeroband_ext._log import log, printable
from zeroband_ext._ranks import Ranks
from zeroband_ext._training import generators, staging
from zeroband_ext._training.holdings import (
    EncodedHolding,
    Holding,
    Piece,
    has_memory,
    local_of,
    stored_tensors,
)


def identify(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") or 1


def _digests(pieces: Iterable[tuple[Piece, Tensor]]) -> list[Any]:
    return [[piece.name, piece.offset, staging.digest(values, piece)] for piece, values in pieces]


def _combine(digests: Iterable[list[Any]]) -> int:
    totals: Counter[str] = Counter()
    for name, _, digest in {(n, tuple(at), d) for rank in digests for n, at, d in rank}:
        totals[name] += digest
    return identify(sorted((name, total % 2**64) for name, total in totals.items()))


def of_values(ranks: Ranks, moment: str, pieces: Iterable[tuple[Piece, Tensor]]) -> int:
    """The same for any sharding, and any number of replicas."""
    return int(ranks.agree(moment, lambda: _digests(pieces), _combine))


def _frozen_values(holding: Holding) -> Iterable[tuple[Piece, Tensor]]:
    local = local_of(holding.parameter)
    if not isinstance(holding, EncodedHolding):
        if has_memory(local := holding.own()) and not local.is_complex():
            yield from ((piece, staging.on_host(local, piece)) for piece in holding.pieces)
        return
    # Quantised weights are compared as they are stored. That matches only under one sharding.
    for piece in holding.pieces:
        for number, stored in enumerate(stored_tensors(local)):
            shape = (stored.numel(),)
            part = Piece(f"{piece.name}{piece.offset}/{number}", shape, (0,), shape, 0)
            yield part, staging.on_host(stored, part)


def traits(ranks: Ranks, moment: str, frozen: Sequence[Holding], device: torch.device) -> str:
    """What an island shows to the others when it joins."""
    pieces = (pair for holding in frozen for pair in _frozen_values(holding))
    agreed = ranks.agree(
        moment,
        lambda: _digests(pieces),
        lambda all_: {"frozen": _combine(all_), "generators": generators.fingerprints(device)},
    )
    return json.dumps(agreed)


def compare_traits(places: list[Json], own_id: int, vary_data: bool, device: torch.device) -> None:
    places = [place for place in places if place["traits"]]
    position = [place["id"] for place in places].index(own_id)
    shown = [json.loads(place["traits"]) for place in places]
    own = shown[position]
    differing = [
        p["name"] for p, t in zip(places, shown, strict=True) if t["frozen"] != own["frozen"]
    ]
    if differing:
        log.warning(
            "the frozen weights of this island differ from those of %s, and rounds share only "
            "what is trained; load the same base model everywhere",
            printable(", ".join(differing)),
        )
    same = {
        name
        for earlier in shown[:position]
        for name, fingerprint in own["generators"].items()
        if earlier["generators"].get(name) == fingerprint
    }
    if same and vary_data:
        generators.move_apart(same, places[position]["index"], device)
        log.info(
            "reseeded the global generators (%s), which were in the same state as another "
            "island's; ZEROBAND_VARY_DATA=0 leaves them alone",
            ", ".join(sorted(same)),
        )
