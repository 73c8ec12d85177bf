"""Defines `torch.ops.zeroband.outer_step_`. Its C++ kernels are built and loaded at first use."""

from typing import Any

import torch

SCHEMA = (
    "outer_step_(Tensor(a!) param, Tensor(b!) anchor, Tensor(c!) momentum, Tensor update, "
    "float lr, float mu) -> ()"
)

_library = torch.library.Library("zeroband", "DEF")
_loaded = False


def define() -> None:
    _library.define(SCHEMA)
    # The kernels for each device take precedence over this one from the moment they are loaded.
    _library.impl("outer_step_", _load_and_call, "CompositeExplicitAutograd")


def _load_and_call(*arguments: Any) -> None:
    global _loaded
    if _loaded:
        raise TypeError("outer_step_ takes dense tensors on the CPU or on a CUDA device")
    from zeroband_ext._torch import layer

    torch.ops.load_library(str(layer.build("outer_step_op")))
    _loaded = True
    torch.ops.zeroband.outer_step_(*arguments)
