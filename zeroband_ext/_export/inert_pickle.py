"""A `pickle_module` for `torch.load` that reads the tensors of any script's checkpoint.

`weights_only` would refuse a file for the script's own classes, such as its arguments. Here only
what that option allows is made, and everything else becomes a dict that does nothing.
"""

import pickle
from typing import Any

import torch.distributed.tensor  # noqa: F401 (It adds DTensor to what torch allows.)

from zeroband_ext._torch import private


class UnknownTensorError(Exception):
    """To leave it out would silently leave out a part of the model."""


class _Inert(dict[Any, Any]):
    def __new__(cls, *_: Any, **__: Any) -> "_Inert":
        return super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __call__(self, *_: Any, **__: Any) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, _: Any) -> None:
        pass

    append = extend = add = __setstate__


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if (allowed := private.safe_globals().get(path)) is not None:
            return allowed
        if name.endswith("Tensor"):
            raise UnknownTensorError(path)
        return _Inert
