"""The audit of weights that move while no step is counted, as under updates made by hand.

No optimizer hook runs then, so it counts backward passes instead.
"""

import weakref
from typing import Any

from torch import Tensor, nn

from zeroband_ext._config.log import log
from zeroband_ext._model import models, samples
from zeroband_ext._model.local_parameters import local_of
from zeroband_ext._session.process_state import ProcessState
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import Function
from zeroband_ext.dropin.hook import Hook

FEWEST_PASSES = 4
PASSES_IF_TIMED = 30
UNCOUNTED = (
    "{name} is being trained, but no optimizer step has been seen in {passes} backward passes, "
    "so no round is held and this island trains alone. {remedy}"
)
USE_THE_CLASS = (
    "For updates made by hand, by a functional optimizer or in a CUDA graph, make a "
    "zeroband_ext.DiLoCo(model) and call its step() after each"
)


class Watch:
    def __init__(self, process: ProcessState, hook: Hook[Any]) -> None:
        self.process, self._hook = process, hook
        self._interval = max(
            process.session.settings.sync_every.steps or PASSES_IF_TIMED, FEWEST_PASSES
        )
        self._steps: tuple[int, int] = (0, 0)
        self._passes = 0
        self._roots: list[weakref.ref[nn.Module]] = []
        self._sample: dict[tuple[int, str], Tensor] = {}

    def after_backward(self) -> None:
        process, hook, trainer = self.process, self._hook, self.process.trainer
        hook.backward_passes += 1
        if trainer is not None:
            trainer.coverage.see_gradients()
        steps = hook.turn_count, trainer.schedule.steps if trainer else 0
        # LBFGS moves the weights between the passes of one step.
        if steps != self._steps or hook.stepping is not None:
            if self._sample:  # It only accumulates gradients, or has many stages. Look less often.
                self._interval *= 2
            self._steps, self._passes, self._sample = steps, 0, {}
        self._passes += 1
        # A script that calls global_group() may well average its gradients itself.
        if self._passes % self._interval or process.caller or (trainer and trainer.ending.finished):
            return
        before, self._sample = self._sample, self._take()
        # FSDP frees a parameter's memory between uses, which reads as zeros.
        held = (key for key, row in before.items() if key in self._sample and row.any())
        moved = (k for k in held if self._sample[k].any() and not self._sample[k].equal(before[k]))
        if before:
            self._interval *= 2
        if (key := next(moved, None)) is not None:
            remedy = "Call the DiLoCo's step() after each" if process.explicit else USE_THE_CLASS
            process.session.fault(UNCOUNTED.format(name=key[1], passes=self._passes, remedy=remedy))

    def _take(self) -> dict[tuple[int, str], Tensor]:
        trainer = self.process.trainer
        roots = trainer.structure.modules if trainer else []
        if not roots or not self.process.explicit:  # It may be another model that moves.
            roots = models.outermost(models.live_instances(nn.Module))
        named = {
            (id(parameter), name): local_of(parameter)
            for root in roots
            for parameter, name in models.names_in(root).items()
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        }
        return dict(zip(named, samples.take(named.values()), strict=True))

    def review(self) -> None:
        """At exit, for a loop that made no call of `backward` either."""
        process = self.process
        failed = self._hook.stepping is not None  # With its own error.
        if process.trainer is not None or process.caller is not None or failed:
            return
        roots = models.outermost(models.live_instances(nn.Module, collect=False))
        if self._hook.backward_passes or any(map(models.names_in, roots)):
            log.warning(
                "no optimizer step was seen, so this island shared nothing. %s", USE_THE_CLASS
            )


_watch: Watch | None = None


def install(process: ProcessState, hook: Hook[Any]) -> Watch:
    global _watch
    _watch = Watch(process, hook)
    compat.install("backward", {"backward": _backward})
    return _watch


def _backward(original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _watch is not None and not _watch.process.ended and private.backward_pass() is None:
        _watch.after_backward()
    return result
