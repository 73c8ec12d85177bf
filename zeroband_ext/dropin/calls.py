"""What can be seen of one call of `optimizer.step()`: its callers, and its gradients."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._model.local_parameters import local_of
from zeroband_ext._stacks import totals
from zeroband_ext._stacks.totals import Progress

# torch runs the hooks from this function, so each optimizer on the stack has one frame of it.
_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__
RUNNER_NAME, RUNNER_FILE = _HOOK_RUNNER.co_name, _HOOK_RUNNER.co_filename


class Callers(NamedTuple):
    nested: bool  # Within another optimizer's step.
    progress: Progress | None


def callers() -> Callers:
    steps, progress = 0, None
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == RUNNER_NAME:
            steps += code.co_filename == RUNNER_FILE
        elif progress is None and (read := totals.reader_for(code.co_filename)):
            progress = read(frame.f_locals.get("self"))
        frame = frame.f_back
    return Callers(steps > 1, progress)


def is_nested() -> bool:
    steps = 0
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == RUNNER_NAME:
            steps += frame.f_code.co_filename == RUNNER_FILE
        frame = frame.f_back
    return steps > 1


def wrappers_of(optimizer: Optimizer) -> list[Any]:
    """The objects whose own `step` has led here, such as Lookahead."""
    found = []
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "step":
            wrapper = frame.f_locals.get("self")
            if any(each is optimizer for each in getattr(wrapper, "__dict__", {}).values()):
                found.append(wrapper)
                optimizer = wrapper
        frame = frame.f_back
    return found


def closure_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def has_gradient(tensors: Iterable[Tensor]) -> bool:
    """One that is not all zeros. It waits for the device."""
    gradients = (local_of(each.grad) for each in tensors if each.grad is not None)
    return any(each.layout != torch.strided or each.is_meta or each.any() for each in gradients)


def has_zero_rates(optimizer: Optimizer) -> bool:
    """A rate on the device is not read. A step that only makes state puts one on the host."""
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if rate is None or not getattr(rate, "is_cpu", True) or rate != 0:
            return False
    return True


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "zeroband cannot follow an optimizer.step() that is captured in a CUDA graph, because "
            "a replay runs no Python and would hold no rounds. Capture only the forward and "
            "backward pass; or make a zeroband_ext.DiLoCo(model) first, and call its step() "
            "after each replay"
        )
