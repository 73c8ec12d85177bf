"""A fixed sample of each tensor's values: enough to see it move, for microseconds a tensor."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from zeroband_ext._model.local_parameters import PLAIN, has_memory, is_encoded, stored_tensors

VALUES = 32
GOLDEN_RATIO = 0.6180339887498949
TAKEN_AS_THEY_ARE = frozenset(
    (
        *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool),
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    )
)


@functools.lru_cache(maxsize=4096)
def positions_in(count: int, device: torch.device) -> Tensor:
    """Spread evenly, and in step with no row length. A small tensor's values repeat."""
    with torch.inference_mode(False):
        if count <= VALUES:
            return torch.tensor([i % count for i in range(VALUES)], device=device)
        spread = [int(i * GOLDEN_RATIO % 1 * count) for i in range(VALUES)]
        return torch.tensor(spread, device=device)


def _readable(local: Tensor) -> Tensor | None:
    if type(local) not in PLAIN and is_encoded(local):
        local = max(stored_tensors(local), key=Tensor.numel, default=torch.empty(0))
    if not has_memory(local):
        return None
    if local.dtype in TAKEN_AS_THEY_ARE:
        return local
    return None if local.is_quantized else local.reshape(-1).view(torch.uint8)


@torch.no_grad()
def take(tensors: Iterable[Tensor]) -> Tensor:
    """A float32 row on the host for each local tensor; zeros where there is nothing to read."""
    listed = [_readable(each) for each in tensors]
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for row, local in enumerate(listed):
        if local is not None and (count := local.numel()):
            device = local.device
            groups[device, local.dtype][row] = local.take(positions_in(count, device))
    # One copy for each device, not one for each tensor.
    blocks = [torch.stack(list(group.values())).cpu().float() for group in groups.values()]
    if len(blocks) == 1 and len(blocks[0]) == len(listed):
        return blocks[0].nan_to_num_()
    rows = torch.zeros(len(listed), VALUES, dtype=torch.float32, device="cpu")
    for group, block in zip(groups.values(), blocks, strict=True):
        rows[list(group)] = block
    return rows.nan_to_num_()


def on_device(local: Tensor) -> Tensor | None:
    readable = _readable(local)
    if readable is None or not (count := readable.numel()):
        return None
    return readable.detach().take(positions_in(count, readable.device))


def differ(a: Tensor, b: Tensor) -> list[bool]:
    return (a != b).any(1).tolist()
