"""Gives each island its own order from `DistributedSampler`."""

from typing import Any

from torch.utils.data import DistributedSampler

from zeroband_ext import _process
from zeroband_ext.dropin.patching import Function, wrap

# The sampler adds the epoch to its seed, so islands are spaced further apart than epochs go.
# Generators use only the low 32 bits of a seed.
SEED_STRIDE = 0x9E3779B1


def install() -> None:
    wrap(DistributedSampler, "__iter__", _iterate)


def _iterate(original: Function, sampler: DistributedSampler[Any]) -> Any:
    presence = _process.live()
    if presence is None or not presence.island.settings.vary_data:
        return original(sampler)
    presence.island.bulletin()  # Brings the index up to date.
    seed = sampler.seed
    sampler.seed = (seed + SEED_STRIDE * presence.island.index) % 2**63
    try:
        return original(sampler)
    finally:
        sampler.seed = seed
