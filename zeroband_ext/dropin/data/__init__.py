"""Gives each island batches of its own: another order, or the part that DATA_SHARD names.

Two rules hold for every source. The change depends only on the island's plan and on what the script
would have drawn, so ranks that were equal or disjoint stay so, and a resume repeats it. And the
global generators are consumed as they would have been, so initial weights stay as seeded.
"""

from zeroband_ext.dropin.after_import import after_import
from zeroband_ext.dropin.data import loaders, samplers, titan


def install() -> None:
    samplers.install()
    loaders.install()
    after_import("torchdata.stateful_dataloader.sampler", samplers.patch_torchdata)
    after_import("transformers.trainer", loaders.patch_trainer)
    after_import("torchtitan.components.data.loader", titan.patch)
    after_import("torchtitan.hf_datasets.text_datasets", titan.patch_before_grain)
