"""Gives each island its own order from `DistributedSampler`, and from Accelerate's counterpart."""

from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler

from zeroband_ext import _process
from zeroband_ext.dropin.patching import Function, wrap

# Samplers add the epoch to their seed, so islands are spaced further apart than epochs go.
# Generators use only the low 32 bits of a seed.
SEED_STRIDE = 0x9E3779B1


def install() -> None:
    wrap(DistributedSampler, "__iter__", _iterate_distributed)
    wrap(RandomSampler, "__iter__", _iterate_random)


def _for_this_island(seed: int) -> int:
    presence = _process.live()
    if presence is None or not presence.island.settings.vary_data:
        return seed
    presence.island.bulletin()  # Brings the index up to date.
    return (seed + SEED_STRIDE * presence.island.index) % 2**63


def _iterate_distributed(original: Function, sampler: DistributedSampler[Any]) -> Any:
    seed = sampler.seed
    sampler.seed = _for_this_island(seed)
    try:
        return original(sampler)
    finally:
        sampler.seed = seed


def _iterate_random(original: Function, sampler: Any) -> Any:
    # Hugging Face's Trainer uses this one, which has just seeded its generator for the epoch.
    if type(sampler).__name__ == "SeedableRandomSampler":
        sampler.generator.manual_seed(_for_this_island(sampler.generator.initial_seed()))
    return original(sampler)
