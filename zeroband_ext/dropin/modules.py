"""Tells the trainer when the script saves or loads the model's weights.

The class is patched, because a hook on the module would be pickled with it.
"""

from typing import Any

from torch import nn

from zeroband_ext._session import process_state
from zeroband_ext._torch import compat
from zeroband_ext._torch.patching import Function
from zeroband_ext._training.diloco import DiLoCoTrainer


def install() -> None:
    compat.install("model_state", {"state_dict": _state_dict, "load_state_dict": _load_state_dict})


def _trainer() -> DiLoCoTrainer | None:
    process = process_state.current
    trainer = process.trainer if process and not process.ended else None
    return trainer if isinstance(trainer, DiLoCoTrainer) and trainer.joined else None


def _state_dict(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    outermost = not args and kwargs.get("destination") is None
    if outermost and (trainer := _trainer()):
        # It may be a wrapper that was put around the model for the save.
        if any(map(trainer.structure.has_module, module.modules())):
            trainer.see_save()
        else:
            trainer.coverage.see_other_module(module)
    return original(module, *args, **kwargs)


def _load_state_dict(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (trainer := _trainer()) and trainer.structure.has_module(module):
        trainer.rewrites.before_model_load()
    return original(module, *args, **kwargs)
