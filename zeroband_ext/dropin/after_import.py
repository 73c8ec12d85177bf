"""Calls a function once a module of another package is there, without importing that package."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from zeroband_ext._config.log import log

Callback = Callable[[ModuleType], None]

_waiting: dict[str, dict[Callback, None]] = {}


def after_import(name: str, callback: Callback) -> None:
    if (module := sys.modules.get(name)) is not None:
        _call(callback, module)
        return
    _waiting.setdefault(name, {})[callback] = None
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _call(callback: Callback, module: ModuleType) -> None:
    """A release that has moved a name must not break the import, or a job that never uses it."""
    try:
        callback(module)
    except (AttributeError, KeyError) as error:
        log.warning("zeroband cannot adapt to this release of %s: %r", module.__name__, error)


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._own
        self._own.exec_module(module)
        for callback in _waiting.pop(name, ()):
            _call(callback, module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


_finder = _Finder()
