"""The numbers that a script or its stack reports. None of them makes the host wait for a device."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroband_ext._model.local_parameters import local_of
from zeroband_ext._session.reporter import Metrics
from zeroband_ext._torch.copies import can_queue_copies

MAX_NAMES = 32  # As kMaxNumbers in csrc/protocol/status.h.
MAX_NAME_LENGTH = 64


def check(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise ValueError(
                f"report() takes names of 1 to {MAX_NAME_LENGTH} printable characters, and got "
                f"{name[: 2 * MAX_NAME_LENGTH]!r}"
            )
        if not is_number(value):
            kind = type(value).__name__
            shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(f"report() takes one real number for {name}, and got a {kind}{shape}")


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not (value.is_complex() or value.is_meta)
    # NumPy's arrays of no dimensions, and its bool, are not registered as real.
    is_scalar = getattr(value, "shape", None) == () and value.dtype.kind in "biuf"
    return is_scalar or isinstance(value, numbers.Real)


class _Copy(NamedTuple):
    """Of a value on its way from a device."""

    host: Tensor
    arrived: torch.Event
    step: int


class Reports:
    def __init__(self, metrics: Metrics, step: Callable[[], int]) -> None:
        self._numbers = metrics.numbers
        self._step = step
        self._by_script: set[str] = set()
        self._copies: dict[str, list[_Copy]] = {}
        self._loss: Tensor | float = 0  # Summed over the backward passes since the last step.
        self._passes = 0
        self._sums_losses = False

    def from_script(self, given: Mapping[str, Any]) -> None:
        if len(names := self._by_script | given.keys()) > MAX_NAMES:
            raise ValueError(
                f"report() takes at most {MAX_NAMES} names in a run, and {list(given)[-1]} is one "
                "too many. A name should not hold a step or anything else that changes"
            )
        self._by_script = names
        if len(names | self._numbers.keys()) > MAX_NAMES:
            for name in self._numbers.keys() - names:
                del self._numbers[name]
        self._take(given)

    def from_stack(self, given: Mapping[str, Any]) -> None:
        """The script's own numbers come first."""
        if len(self._by_script | self._numbers.keys() | given.keys()) <= MAX_NAMES:
            self._take(
                {k: v for k, v in given.items() if k not in self._by_script and is_number(v)}
            )

    def add_loss(self, loss: Any, is_scaled: bool) -> None:
        """Of one backward pass. `is_scaled`: it has been divided by their number in a step."""
        if isinstance(loss, Tensor) and is_number(loss) and "loss" not in self._by_script:
            self._loss = self._loss + local_of(loss.detach()).reshape(()).float()
            self._passes += 1
            self._sums_losses = is_scaled

    def after_step(self) -> None:
        if self._passes:
            loss = self._loss if self._sums_losses else self._loss / self._passes
            self._loss = self._passes = 0
            self.from_stack({"loss": loss})
        elif self._copies:
            self._take({})

    def _take(self, given: Mapping[str, Any]) -> None:
        for name, copies in list(self._copies.items()):
            while copies and copies[0].arrived.query():
                self._publish(name, float(copies[0].host), copies.pop(0).step)
            if not copies:
                del self._copies[name]
        for name, value in given.items():
            value = local_of(value.detach()) if isinstance(value, Tensor) else value
            if isinstance(value, Tensor) and can_queue_copies(value):
                # The oldest is kept, or a host that runs ahead would never see one arrive.
                copies = self._copies.setdefault(name, [])
                copies[1:] = [self._download(value)]
            else:
                self._copies.pop(name, None)
                self._publish(name, float(value), self._step())

    def _download(self, value: Tensor) -> _Copy:
        host = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True)
        host.copy_(value, non_blocking=True)
        arrived = torch.accelerator.current_stream(value.device).record_event()
        return _Copy(host, arrived, self._step())

    def _publish(self, name: str, value: float, step: int) -> None:
        finite = value if math.isfinite(value) else None
        self._numbers[name] = {"name": name, "value": finite, "step": step}
