"""Notices a file that this island writes with torch.save, and that another process writes too.

Nothing is added to the file or beside it. A write shows in its time and size.
"""

import os
import time
from typing import Any

from zeroband_ext._config.log import log
from zeroband_ext._session import process_state
from zeroband_ext._torch import compat
from zeroband_ext._torch.patching import Function
from zeroband_ext.dropin.folders import sharing

SHARED_FILE = """this island saves to the path %s, which another process has also written during
  this run. If that is another island, they overwrite each other's checkpoints.
  %s"""
PATH = "_zeroband_path"  # An attribute that torch's writer gains.

Stamp = tuple[int, int]

_written: dict[str, Stamp | None] = {}  # As this process left each file; None while it writes.
_began_ns = 0


def install() -> None:
    global _began_ns
    _began_ns = time.time_ns()
    if not compat.install("file_saves", {"__init__": _open, "__exit__": _close}):
        log.warning("%s", compat.explain("file_saves"))


def _stamp(path: str) -> Stamp | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return (found.st_mtime_ns, found.st_size) if os.path.isfile(path) else None


def _is_watched() -> bool:
    return process_state.current is not None and sharing.speaks_for(process_state.current.session)


def _warning(path: str) -> str | None:
    own, now = _written.get(path, (0, 0)), _stamp(path)
    if own is None or now is None or now == own or _written.get(path, (0, 0)) != own:
        return None
    # An older file is from an earlier launch.
    if path in _written or now[0] > _began_ns:
        return SHARED_FILE % (path, sharing.REMEDY)
    return None


def _open(original: Function, writer: Any, name: Any, *args: Any, **kwargs: Any) -> None:
    if _is_watched():
        path = vars(writer)[PATH] = os.path.abspath(name)
        if warning := _warning(path):
            sharing.warn_once(SHARED_FILE, warning)
        _written[path] = None
    original(writer, name, *args, **kwargs)


def _close(original: Function, writer: Any, *args: Any) -> Any:
    try:
        return original(writer, *args)
    finally:
        if (path := vars(writer).get(PATH)) and _is_watched():
            _written[path] = _stamp(path)
            sharing.watch(SHARED_FILE, path, lambda: _warning(path))
