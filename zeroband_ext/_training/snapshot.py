"""One rank's weights and inner optimizer state as bytes, for a joiner in ddp or dpu mode.

Eight bytes of length, a JSON index, then the tensors end to end. Nothing is unpickled.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._training.holdings import Holding, is_dtensor, local_of

LENGTH_BYTES = 8


def _by_name(holdings: Mapping[Tensor, Holding]) -> list[Holding]:
    return sorted(holdings.values(), key=lambda holding: holding.name)


def pack(holdings: Mapping[Tensor, Holding], optimizers: Sequence[Optimizer]) -> bytes:
    tensors: list[Tensor] = []

    def describe(value: Any, holding: Holding) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise TypeError(
                f"a joiner cannot be sent optimizer state of type {type(value).__name__} "
                f"({holding.name}); use ZEROBAND_MODE=diloco with this optimizer"
            )
        tensors.append(local := local_of(value))
        return {
            "dtype": str(local.dtype).removeprefix("torch."),
            "shape": local.shape,
            "on_host": local.is_cpu,
            "sharded": is_dtensor(value),
        }

    index = [
        {
            "weights": describe(holding.local(), holding),
            "states": [
                {k: describe(v, holding) for k, v in each.state.get(holding.parameter, {}).items()}
                for each in optimizers
            ],
        }
        for holding in _by_name(holdings)
    ]
    text = json.dumps(index).encode()
    packed = bytearray(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    start = len(packed)
    packed += bytes(sum(tensor.nbytes for tensor in tensors))
    whole = torch.frombuffer(packed, dtype=torch.uint8)
    for tensor in tensors:
        whole[start : (start := start + tensor.nbytes)] = tensor.reshape(-1).view(torch.uint8)
    return bytes(packed)


def unpack(
    packed: memoryview, holdings: Mapping[Tensor, Holding], optimizers: Sequence[Optimizer]
) -> None:
    start = LENGTH_BYTES + int.from_bytes(packed[:LENGTH_BYTES], "little")
    index = json.loads(bytes(packed[LENGTH_BYTES:start]))
    whole = torch.frombuffer(packed, dtype=torch.uint8)

    def rebuild(described: Any, holding: Holding) -> Any:
        nonlocal start
        if not isinstance(described, dict):
            return described
        dtype, shape = vars(torch).get(described["dtype"]), described["shape"]
        size = math.prod(shape) * dtype.itemsize if isinstance(dtype, torch.dtype) else -1
        if not isinstance(dtype, torch.dtype) or not 0 <= size <= len(whole) - start:
            raise ValueError("the run sent a malformed snapshot")
        tensor = whole[start : (start := start + size)].clone().view(dtype).view(shape)
        if described["sharded"]:
            sharded = torch.empty_like(holding.parameter.detach(), dtype=dtype)
            local_of(sharded).copy_(tensor)
            return sharded
        return tensor if described["on_host"] else tensor.to(holding.local().device)

    for holding, item in zip(_by_name(holdings), index, strict=True):
        holding.publish(holding.local().copy_(rebuild(item["weights"], holding)))
        if len(item["states"]) != len(optimizers):
            raise ValueError("the run has another number of optimizers than this island")
        for optimizer, state in zip(optimizers, item["states"], strict=True):
            optimizer.state.pop(holding.parameter, None)
            if state:
                optimizer.state[holding.parameter] = {
                    key: rebuild(value, holding) for key, value in state.items()
                }
