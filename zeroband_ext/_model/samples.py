"""A fixed sample of each tensor's values: enough to see it move, for microseconds a tensor."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zeroband_ext._model.local_parameters import PLAIN, has_memory, is_encoded, stored_tensors
from zeroband_ext._torch.copies import can_queue_copies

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
    if count <= VALUES:
        positions = [i % count for i in range(VALUES)]
    else:
        positions = [int(i * GOLDEN_RATIO % 1 * count) for i in range(VALUES)]
    with torch.inference_mode(False):
        return torch.tensor(positions, device="cpu").to(device)


def _readable(local: Tensor) -> Tensor | None:
    if type(local) not in PLAIN and is_encoded(local):
        local = max(stored_tensors(local), key=Tensor.numel, default=torch.empty(0))
    if not has_memory(local):
        return None
    if local.dtype in TAKEN_AS_THEY_ARE:
        return local
    return None if local.is_quantized else local.reshape(-1).view(torch.uint8)


class HostCopies:
    """Of small tensors that nothing else writes to. Only `wait` waits for a device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [each.to("cpu", non_blocking=can_queue_copies(each)) for each in tensors]
        devices = {each.device for each in tensors if can_queue_copies(each)}
        self._events = [torch.accelerator.current_stream(each).record_event() for each in devices]
        self.on_host = not devices

    def wait(self) -> list[Tensor]:
        for event in self._events:
            if not event.query():
                event.synchronize()
        return self._copies


class Sample:
    """A float32 row on the host for each local tensor; zeros where there is nothing to read.

    It has the values as they are when it is made, however late `rows` is read.
    """

    @torch.no_grad()
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        listed = [_readable(each) for each in tensors]
        groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for row, local in enumerate(listed):
            if local is not None and (count := local.numel()):
                device = local.device
                groups[device, local.dtype][row] = local.take(positions_in(count, device))
        self._count, self._groups = len(listed), [list(group) for group in groups.values()]
        # One copy for each device, not one for each tensor.
        self.copies = HostCopies([torch.stack(list(group.values())) for group in groups.values()])

    @functools.cached_property
    def rows(self) -> Tensor:
        blocks = [each.float() for each in self.copies.wait()]
        if len(blocks) == 1 and len(blocks[0]) == self._count:
            return blocks[0].nan_to_num()
        rows = torch.zeros(self._count, VALUES, dtype=torch.float32, device="cpu")
        for group, block in zip(self._groups, blocks, strict=True):
            rows[group] = block
        return rows.nan_to_num_()


def take(tensors: Iterable[Tensor]) -> Tensor:
    return Sample(tensors).rows


def on_device(local: Tensor) -> Tensor | None:
    readable = _readable(local)
    if readable is None or not (count := readable.numel()):
        return None
    return readable.detach().take(positions_in(count, readable.device))


def differ(a: Tensor, b: Tensor) -> list[bool]:
    return (a != b).any(1).tolist()
