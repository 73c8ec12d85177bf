"""Moves islands apart whose global random generators are in the same state."""

import hashlib
import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch


def _generators() -> dict[str, tuple[Any, Callable[[int], Any]]]:
    """The state of each generator in use, and how to seed it."""
    found: dict[str, tuple[Any, Callable[[int], Any]]] = {
        "torch": (torch.get_rng_state().tolist(), torch.default_generator.manual_seed),
        "random": (random.getstate(), random.seed),
    }
    if torch.cuda.is_initialized():
        found["cuda"] = (torch.cuda.get_rng_state().tolist(), torch.cuda.manual_seed)
    if (numpy := sys.modules.get("numpy.random")) is not None:
        state = numpy.get_state(legacy=False)["state"].values()
        words = [each.tolist() if hasattr(each, "tolist") else each for each in state]
        found["numpy"] = (words, lambda seed: numpy.seed(seed % 2**32))
    return found


def _hash(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def fingerprints() -> dict[str, int]:
    return {name: _hash(state) for name, (state, _) in _generators().items()}


def move_apart(names: Collection[str], index: int) -> None:
    """A new seed depends on the old state, so ranks that were equal stay equal."""
    for name, (state, seed) in _generators().items():
        if name in names:
            seed(_hash(state, index))
