"""DeepSpeed gives its optimizer flat float32 partitions in place of the model's parameters."""

import sys
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from zeroband_ext._model.masters import Masters, Part, Span
from zeroband_ext._model.models import instances_of

RUNTIME = "deepspeed.runtime"


def shard_of(parameter: Tensor) -> Tensor | None:
    """Under ZeRO-3 a parameter is empty between uses, and this holds the rank's values."""
    return vars(parameter).get("ds_tensor")


def _slice_of(parameter: Tensor, begin: int, count: int) -> Tensor:
    return parameter.data.view(-1)[begin : begin + count]


def _start_of_shard(parameter: Any, count: int) -> Tensor:
    return _slice_of(parameter.ds_tensor, 0, count)


def _add_partition(found: Masters, master: Tensor, parameters: list[Any], group: Any) -> None:
    first_rank, spans = min(dist.get_process_group_ranks(group)), []
    for parameter in parameters:
        if (mapping := parameter._hp_mapping) is not None:
            begin, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            values = partial(_slice_of, parameter, begin, count)
            part = Part(tuple(parameter.shape) or (1,), begin, first_rank, values)
            spans.append(Span(parameter, mapping.hp_fragment_address.start, count, part))
    found.add(master, spans)
    found.backed.update(parameters)


def span_of(parameter: Any) -> tuple[int, int]:
    """Under ZeRO-3, where this rank's values begin in the flattened parameter, and how many."""
    size = parameter.partition_numel()
    begin = size * dist.get_rank(parameter.ds_process_group)
    return begin, max(min(size, parameter.ds_numel - begin), 0)


def _add_shards(found: Masters, master: Tensor, parameters: list[Any]) -> None:
    spans, start = [], 0
    for parameter in parameters:
        group, (begin, count) = parameter.ds_process_group, span_of(parameter)
        if count:
            first_rank = min(dist.get_process_group_ranks(group or dist.group.WORLD))
            values = partial(_start_of_shard, parameter, count)
            part = Part(tuple(parameter.ds_shape) or (1,), begin, first_rank, values)
            spans.append(Span(parameter, start, count, part))
        start += parameter.partition_numel()
    found.add(master, spans)
    found.backed.update(parameters)


def _gather_stage_3(zero: Any) -> None:
    zero._partition_all_parameters()
    zero.invalidate_secondary_tensor()
    if persistent := zero.persistent_parameters:
        persistent[0].all_gather(persistent)


def add_masters(found: Masters, tensors: set[Tensor]) -> None:
    """Adds the partitions of each engine whose optimizer holds any of `tensors`."""
    if RUNTIME not in sys.modules:
        return
    for path, masters, parameters in (
        ("zero.stage_1_and_2:DeepSpeedZeroOptimizer", "single_partition_of_fp32_groups", "bit16"),
        ("bf16_optimizer:BF16_Optimizer", "fp32_groups_flat_partition", "bf16"),
    ):
        for zero in instances_of(f"{RUNTIME}.{path}"):
            if not tensors.isdisjoint(getattr(zero, masters, ())):
                groups = getattr(zero, f"{parameters}_groups"), zero.real_dp_process_group
                for partition in zip(getattr(zero, masters), *groups, strict=True):
                    _add_partition(found, *partition)
                found.gathers.append(zero.update_lp_params)
    for zero in instances_of(f"{RUNTIME}.zero.stage3:DeepSpeedZeroOptimizer_Stage3"):
        if not tensors.isdisjoint(zero.fp32_partitioned_groups_flat):
            if zero.swap_optimizer:
                raise ValueError("zeroband cannot reach weights that DeepSpeed offloads to NVMe")
            for shards in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
                _add_shards(found, *shards)
            found.gathers.append(partial(_gather_stage_3, zero))
