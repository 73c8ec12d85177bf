"""Megatron-Core's distributed optimizer steps this rank's slice of each parameter."""

from functools import partial
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor

from zeroband_ext._model.masters import Masters, Part, Span
from zeroband_ext._model.models import instances_of

OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"


def _slice_of(parameter: Tensor, span: Any) -> Tensor:
    return parameter.data.view(-1)[span.start : span.end]


def slices_of(optimizer: Any) -> list[tuple[Tensor, Tensor]]:
    """Each parameter, with the slice that the inner optimizer steps."""
    half = zip(
        chain(*optimizer.model_float16_groups),
        chain(*optimizer.shard_fp32_from_float16_groups),
        chain(*optimizer.shard_float16_groups),
        strict=True,
    )
    single = zip(
        chain(*optimizer.model_fp32_groups), chain(*optimizer.shard_fp32_groups), strict=True
    )
    # A precision-aware optimizer steps the 16-bit slice, and keeps the master in its own state.
    return [*single, *((whole, own if master is None else master) for whole, master, own in half)]


def add_masters(found: Masters, tensors: set[Tensor]) -> None:
    """Adds the slices of each distributed optimizer that holds any of `tensors`."""
    for optimizer in instances_of(OPTIMIZER):
        slices = slices_of(optimizer) if hasattr(optimizer, "model_float16_groups") else []
        if tensors.isdisjoint(master for _, master in slices):
            continue
        first_rank = min(dist.get_process_group_ranks(optimizer.data_parallel_group))
        for parameter, master in slices:
            span = optimizer._get_model_param_range_map(parameter)["param"]
            values = partial(_slice_of, parameter, span)
            part = Part(tuple(parameter.shape) or (1,), span.start, first_rank, values)
            found.add(master, [Span(parameter, 0, span.size, part)])
        found.backed.update(each for buffer in optimizer.buffers for each in buffer.params)
        for chunk in optimizer.model_chunks:
            found.gathers.append(partial(chunk.start_param_sync, force_sync=True))
