"""Warns, once, on each island that saves to a path which another also uses.

The island that saves first cannot know yet. So recent paths are looked at again: around each save,
at growing intervals after it, and at exit.
"""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zeroband_ext._config.log import log, printable
from zeroband_ext.dropin.folders.claims import Folder
from zeroband_ext.dropin.folders.identity import Identity

if TYPE_CHECKING:
    from zeroband_ext._session.session import Session

WATCHED_PATHS = 4
NEIGHBOURS = 8
FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS = 0.1, 300
REMEDY = """Give each island its own path, which needs no edit of the script:
    with zeroband run, put {island} in an argument:  train.py --output-dir 'runs/{island}'
    otherwise, use another working directory or output flag at each site"""
SHARED_FOLDER = """this island shares the checkpoint folder %s with %s.
  Their Distributed Checkpoints are kept apart in subfolders. But if the script deletes, renames or
  converts the folder, or writes other files to it, one island spoils the other's checkpoint.
  %s"""
SHARED_SAFETENSORS = """this island shares the checkpoint folder %s with %s.
  Only the first island's safetensors files lie in the folder itself, and tools other than dcp.load
  will read those, however old; the others' are in subfolders. If the script deletes, renames or
  converts the folder, one island spoils the other's checkpoint.
  %s"""
UNKNOWN_WRITER = """zeroband cannot keep apart what islands save through %s. If they save to one
  path, they overwrite each other.
  %s"""

Check = Callable[[], str | None]  # Returns a warning, if one is due.

_lock, _looking = threading.Lock(), threading.Lock()
_checks: dict[str, dict[str, Check]] = {}  # By kind of warning, then by path.
_warned: set[str] = set()
_saved = threading.Event()


def warn_once(kind: str, warning: str) -> None:
    with _lock:
        if kind in _warned:
            return
        _warned.add(kind)
        _checks.pop(kind, None)
    log.warning("%s", warning)


def look() -> None:
    if not _checks:
        return
    with _lock:
        due = [(kind, check) for kind, checks in _checks.items() for check in checks.values()]
    for kind, check in due:
        # The script may be deleting what is looked at, and a warning must never fail a save.
        with contextlib.suppress(Exception):
            if warning := check():
                warn_once(kind, warning)


def _keep_looking() -> None:
    pause = FIRST_PAUSE_SECONDS
    while True:
        if _saved.wait(pause if pause < LAST_PAUSE_SECONDS else None):
            _saved.clear()
            pause = FIRST_PAUSE_SECONDS
        else:
            with _looking:
                look()
            pause *= 2


def _look_a_last_time() -> None:
    """The thread must not be inside the core when the interpreter ends."""
    if _checks:
        with _looking:
            look()
            _checks.clear()


@functools.cache
def _start() -> None:
    threading.Thread(target=_keep_looking, name="zeroband-paths", daemon=True).start()
    atexit.register(_look_a_last_time)
    os.register_at_fork(after_in_child=_checks.clear)


def speaks_for(session: "Session") -> bool:
    return session.ranks.rank == 0 and session.in_this_process


def watch(kind: str, path: str, check: Check) -> None:
    with _lock:
        if kind in _warned:
            return
        checks = _checks.setdefault(kind, {})
        checks.pop(path, None)
        checks[path] = check
        if len(checks) > WATCHED_PATHS:
            del checks[next(iter(checks))]
    _start()
    _saved.set()


def _other_savers(session: "Session", folder: Folder) -> set[str]:
    identity = Identity.of(session)
    found = list(folder.claims().values())
    # A script that saves to "tmp" and then renames it has moved the other's claim next door.
    for neighbour in folder.neighbours(NEIGHBOURS):
        claim = neighbour.claim_in("")
        if claim and claim.folder == folder.name and session.has_met(claim.island or ""):
            found.append(claim)
    return {claim.island for claim in found if claim.island and not identity.owns(claim)}


def watch_folder(session: "Session", folder: Folder) -> None:
    text = SHARED_SAFETENSORS if folder.is_safetensors else SHARED_FOLDER

    def check() -> str | None:
        others = printable(", ".join(sorted(_other_savers(session, folder))))
        return text % (folder.path, others, REMEDY) if others else None

    if speaks_for(session):
        watch(text, folder.path, check)
        look()


def warn_of_an_unknown_writer(session: "Session", writer: Any) -> None:
    if speaks_for(session) and len(session.islands()) > 1:
        warn_once(UNKNOWN_WRITER, UNKNOWN_WRITER % (type(writer).__name__, REMEDY))
