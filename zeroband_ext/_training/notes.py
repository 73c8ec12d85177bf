"""What ranks tell the whole run with a round: a line of JSON each, unless it repeats another's."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from zeroband_ext._session.session import Json


def notes_of(contributor: Json) -> list[Json]:
    """Rank 0's comes first. They have many readers, so they are parsed once."""
    if "notes" not in contributor:
        contributor["notes"] = list(map(json.loads, (contributor["note"] or "{}").split("\n")))
    notes: list[Json] = contributor["notes"]
    return notes


def said_by(contributor: Json, key: str) -> list[Any]:
    return [note[key] for note in notes_of(contributor) if key in note]


def said_in(outcome: Json, key: str) -> Iterator[Any]:
    return (value for each in outcome["contributors"] for value in said_by(each, key))


def differing(outcome: Json, key: str) -> set[str]:
    """Of tensors noted as `name: [size, digest]`, those that the islands disagree on."""
    seen: dict[tuple[str, int], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for each in outcome["contributors"]:
        for digests in said_by(each, key):
            for name, (size, digest) in digests.items():
                seen[name, size][each["id"]].add(digest)
    return {name for (name, _), by in seen.items() if not set.intersection(*by.values())}


def gathering_in(outcome: Json) -> list[Json]:
    """The contributors that wait for all the others: in `sync()`, or at the end."""
    return [each for each in outcome["contributors"] if each["closing"] or each["syncs"]]


def is_probe(outcome: Json) -> bool:
    """The round has only timed the links, and has no notes."""
    return bool(outcome["plan"] and outcome["plan"]["probe"])
