"""Tells an island's ranks from their children, whose process groups must stay plain.

Asynchronous checkpointing makes a default Gloo group in a child, and so may a script's evaluator
or data server. They inherit ZEROBAND_REPLACE, but they are not islands.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zeroband_ext._config.log import log

VARIABLE = "_ZEROBAND_ISLAND_PID"
# An empty file that a rank holds open, for children that were started before it had a group.
MARK = "zeroband-rank"

_rank: int | None = None  # The process that is or was a rank. A fork inherits the number.
_descriptor: int | None = None


def mark_this_rank() -> None:
    global _rank, _descriptor
    _rank, _descriptor = os.getpid(), None
    os.environ[VARIABLE] = str(_rank)
    with contextlib.suppress(OSError):
        _descriptor = os.memfd_create(MARK)


def unmark_this_rank() -> None:
    """A script that has finished with its own group may start the real ranks."""
    global _descriptor
    if _rank == os.getpid():
        os.environ.pop(VARIABLE, None)
        if _descriptor is not None:
            os.close(_descriptor)
            _descriptor = None


def _ancestors() -> Iterator[int]:
    process = os.getppid()
    while process > 0:
        yield process
        try:
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
        except OSError:
            return


def _is_marked(process: int) -> bool:
    for descriptor in Path(f"/proc/{process}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(f"/memfd:{MARK}"):
                return True
    return False


def is_child_of_a_rank() -> bool:
    if _rank == os.getpid():
        return False  # Under some launchers rank 0 is its parent, and may still have a last group.
    if os.environ.get(VARIABLE, str(os.getpid())) != str(os.getpid()):
        return True
    with contextlib.suppress(OSError):
        return any(map(_is_marked, _ancestors()))
    return False


def warn_if_it_trains() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    warned = False

    def warn(*_: Any) -> None:
        nonlocal warned
        if not warned:
            warned = True
            log.warning(
                "no DiLoCo is happening in this process, which trains: a rank of an island "
                "started it, so its process group is plain. To make it an island of its own, "
                'write backend="zeroband"'
            )

    register_optimizer_step_post_hook(warn)
