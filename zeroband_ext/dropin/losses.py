"""Reports the loss of a script whose training stack handles it, so that the script need not."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from zeroband_ext._session import process_state
from zeroband_ext._torch import private
from zeroband_ext._torch.patching import Function, wrap
from zeroband_ext._training.reports import Reports
from zeroband_ext.dropin.after_import import after_import

# Stacks run within each other, as Accelerate does in Trainer. The outermost knows the true loss.
_within = threading.local()


def _reports() -> Reports | None:
    process = process_state.live()
    return process.reports if process else None


@private.disable_dynamo
def _add_loss(loss: Any, is_scaled: bool) -> None:
    if reports := _reports():
        reports.add_loss(loss, is_scaled)


def _backward(argument: str | None, is_scaled: bool) -> Function:
    """For a method that gets the loss as its first `argument`, or else returns it."""

    def backward(original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_within, "backward", False):
            return original(owner, *args, **kwargs)
        if argument is not None:
            _add_loss(args[0] if args else kwargs.get(argument), is_scaled)
        _within.backward = True
        try:
            result = original(owner, *args, **kwargs)
        finally:
            _within.backward = False
        if argument is None:
            _add_loss(result, is_scaled)
        return result

    return backward


def _logger(read: Callable[..., dict[str, Any]]) -> Function:
    """For a method that logs. `read` gets its arguments."""

    def log(original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if reports := _reports():
            reports.from_stack(read(*args, **kwargs))
        return original(owner, *args, **kwargs)

    return log


def _trainer_logs(logs: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    return {"eval_loss": (logs or {}).get("eval_loss")}


def _composer_logs(metrics: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    return {"loss": (metrics or {}).get("loss/train/total")}


def _titan_logs(step: Any = 0, global_avg_loss: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    return {"loss": global_avg_loss}


def _titan_validates(loss: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    return {"eval_loss": loss}


_LIGHTNING = {"Strategy.backward": _backward("closure_loss", is_scaled=True)}
_TITAN = {
    "MetricsProcessor.log": _logger(_titan_logs),
    "MetricsProcessor.log_validation": _logger(_titan_validates),
}
WRAPPERS = {
    "transformers.trainer": {
        "Trainer.training_step": _backward(None, is_scaled=True),
        "Trainer.log": _logger(_trainer_logs),
    },
    "accelerate.accelerator": {"Accelerator.backward": _backward("loss", is_scaled=False)},
    "deepspeed.runtime.engine": {"DeepSpeedEngine.backward": _backward("loss", is_scaled=False)},
    "lightning.pytorch.strategies.strategy": _LIGHTNING,
    "pytorch_lightning.strategies.strategy": _LIGHTNING,
    "composer.loggers.logger": {"Logger.log_metrics": _logger(_composer_logs)},
    "torchtitan.observability.metrics": _TITAN,
    "torchtitan.components.metrics": _TITAN,  # Before 0.4.
}


def _wrap_all(module: ModuleType) -> None:
    for path, wrapper in WRAPPERS[module.__name__].items():
        owner, method = path.split(".")
        wrap(getattr(module, owner), method, wrapper)


@functools.cache
def install() -> None:
    for name in WRAPPERS:
        after_import(name, _wrap_all)
