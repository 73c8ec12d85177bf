"""The one way in which torch's functions are replaced."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
MARK = "_zeroband_wrapper"


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Replaces `owner.name` with `wrapper(original, *args, **kwargs)`, once."""
    original = getattr(owner, name)
    if getattr(original, MARK, None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(wrapped, MARK, wrapper)
    static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if static else wrapped)
