"""Sees the script draw and load weights, which it may do before `init_process_group`."""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor

from zeroband_ext._model import loads
from zeroband_ext._session import process_state
from zeroband_ext._torch import compat
from zeroband_ext._torch.patching import Function, wrap
from zeroband_ext.dropin.after_import import after_import


@functools.cache
def install() -> None:
    compat.install("weight_loads", {"load_state_dict": _load_model, "load": _load_file})
    compat.install("weight_draws", dict.fromkeys(compat.DRAWS, _draw))
    after_import("safetensors.torch", lambda module: wrap(module, "load_file", _load_file))
    after_import("transformers.modeling_utils", _patch_transformers)


def _draw(original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    process = process_state.live()
    # Not during training, where the wait for the device would slow each step.
    if isinstance(result, Tensor) and (process is None or process.trainer is None):
        loads.note_drawn(result)
    return result


def _load_model(original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    loads.note_model()
    return result


def _load_file(original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    loads.note_file()
    return result


def _patch_transformers(module: ModuleType) -> None:
    """It fills a model's tensors without `load_state_dict`."""
    original = module.PreTrainedModel.from_pretrained.__func__
    counted = functools.wraps(original)(
        lambda *args, **kwargs: _load_model(original, *args, **kwargs)
    )
    module.PreTrainedModel.from_pretrained = classmethod(counted)
