"""Moves islands apart whose global random generators are in the same state."""

import hashlib
import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch


def _generators(device: torch.device) -> dict[str, tuple[Any, Callable[[int], Any]]]:
    """The state of each generator in use, and how to seed it. `device` is the weights'."""
    found: dict[str, tuple[Any, Callable[[int], Any]]] = {
        "torch": (torch.get_rng_state().tolist(), torch.default_generator.manual_seed),
        "random": (random.getstate(), random.seed),
    }
    if torch.cuda.is_initialized():
        index = device.index if device.type == "cuda" else torch.cuda.current_device()
        generator = torch.cuda.default_generators[index]
        found["cuda"] = (generator.get_state().tolist(), generator.manual_seed)
    if (numpy := sys.modules.get("numpy.random")) is not None:
        state = numpy.get_state(legacy=False)["state"].values()
        words = [each.tolist() if hasattr(each, "tolist") else each for each in state]
        found["numpy"] = (words, lambda seed: numpy.seed(seed % 2**32))
    return found


def _hash(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def fingerprints(device: torch.device) -> dict[str, int]:
    return {name: _hash(state) for name, (state, _) in _generators(device).items()}


def move_apart(names: Collection[str], index: int, device: torch.device) -> None:
    """A new seed depends on the old state, so ranks that were equal stay equal."""
    for name, (state, seed) in _generators(device).items():
        if name in names:
            seed(_hash(state, index))
