"""One rank's weights and inner optimizer state as bytes, for a joiner in ddp or dpu mode.

Eight bytes of length, a JSON index, then the tensors end to end. Nothing is unpickled.
A float32 tensor that is exact in bf16 has only the upper half of each value there.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext import _core
from zeroband_ext._model.local_parameters import LocalParameter, is_dtensor, local_of

LENGTH_BYTES = 8
# It stands in place of a dtype, so that a reader that does not know it refuses the snapshot.
HALVED = "float32 as bfloat16"
LOWER, UPPER = slice(0, None, 2), slice(1, None, 2)


def _halves_of(floats: Tensor) -> Tensor:
    return floats.reshape(-1).contiguous().view(torch.int16)


def _is_exact_in_bf16(local: Tensor) -> bool:
    return local.dtype == torch.float32 and local.numel() > 1 and not _halves_of(local)[LOWER].any()


def _by_name(local_parameters: Mapping[Tensor, LocalParameter]) -> list[LocalParameter]:
    return sorted(local_parameters.values(), key=lambda local_parameter: local_parameter.name)


def pack(
    local_parameters: Mapping[Tensor, LocalParameter], optimizers: Sequence[Optimizer]
) -> _core.Buffer:
    tensors: list[tuple[Tensor, bool]] = []

    def describe(value: Any, local_parameter: LocalParameter) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise TypeError(
                f"a joiner cannot be sent optimizer state of type {type(value).__name__} "
                f"({local_parameter.name}); use ZEROBAND_MODE=diloco with this optimizer"
            )
        halved = _is_exact_in_bf16(local := local_of(value))
        tensors.append((local, halved))
        return {
            "dtype": HALVED if halved else str(local.dtype).removeprefix("torch."),
            "shape": local.shape,
            "on_host": local.is_cpu,
            "sharded": is_dtensor(value),
        }

    index = [
        {
            "weights": describe(local_parameter.local(), local_parameter),
            "states": [
                {
                    k: describe(v, local_parameter)
                    for k, v in each.state.get(local_parameter.parameter, {}).items()
                }
                for each in optimizers
            ],
        }
        for local_parameter in _by_name(local_parameters)
    ]
    text = json.dumps(index).encode()
    head = len(text).to_bytes(LENGTH_BYTES, "little") + text
    start = len(head)
    packed = _core.Buffer(start + sum(tensor.nbytes >> halved for tensor, halved in tensors))
    memoryview(packed)[:start] = head
    whole = torch.frombuffer(packed, dtype=torch.uint8)
    for tensor, halved in tensors:
        flat = _halves_of(tensor)[UPPER].contiguous() if halved else tensor.reshape(-1)
        whole[start : (start := start + flat.nbytes)] = flat.view(torch.uint8)
    return packed


def unpack(
    packed: memoryview,
    local_parameters: Mapping[Tensor, LocalParameter],
    optimizers: Sequence[Optimizer],
) -> None:
    start = LENGTH_BYTES + int.from_bytes(packed[:LENGTH_BYTES], "little")
    index = json.loads(bytes(packed[LENGTH_BYTES:start]))
    whole = torch.frombuffer(packed, dtype=torch.uint8)

    def rebuild(described: Any, local_parameter: LocalParameter) -> Any:
        nonlocal start
        if not isinstance(described, dict):
            return described
        halved, shape = described["dtype"] == HALVED, described["shape"]
        dtype = torch.bfloat16 if halved else vars(torch).get(described["dtype"])
        size = math.prod(shape) * dtype.itemsize if isinstance(dtype, torch.dtype) else -1
        if not isinstance(dtype, torch.dtype) or not 0 <= size <= len(whole) - start:
            raise ValueError("the run sent a malformed snapshot")
        tensor = whole[start : (start := start + size)].clone().view(dtype).view(shape)
        tensor = tensor.float() if halved else tensor
        if described["sharded"]:
            sharded = torch.empty_like(local_parameter.parameter.detach(), dtype=tensor.dtype)
            local_of(sharded).copy_(tensor)
            return sharded
        return tensor if described["on_host"] else tensor.to(local_parameter.local().device)

    for local_parameter, item in zip(_by_name(local_parameters), index, strict=True):
        local_parameter.publish(
            local_parameter.local().copy_(rebuild(item["weights"], local_parameter))
        )
        if len(item["states"]) != len(optimizers):
            raise ValueError("the run has another number of optimizers than this island")
        for optimizer, state in zip(optimizers, item["states"], strict=True):
            optimizer.state.pop(local_parameter.parameter, None)
            if state:
                optimizer.state[local_parameter.parameter] = {
                    key: rebuild(value, local_parameter) for key, value in state.items()
                }
    if start != len(whole):
        raise ValueError("the run sent a malformed snapshot")
