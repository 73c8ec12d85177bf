"""Keeps a script's signal handlers from running while the weights and the outer state disagree.

Scripts on spot machines save a checkpoint from a SIGTERM handler, and Python runs that between any
two statements. Blocking the signal would not do: another thread would receive it.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from zeroband_ext import _core

# Those that schedulers, launchers and people send to ask for a checkpoint or an exit.
SIGNALS: list[int] = [
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
]


def _set_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Keeps a handler that a library has put in front of Python's, as faulthandler does."""
    action = _core.SignalAction(number)
    signal.signal(number, handler)
    action.install(number)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Nothing in the block may wait for another island."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: dict[int, FrameType | None] = {}
    handlers = {each: handler for each in SIGNALS if callable(handler := signal.getsignal(each))}
    with contextlib.ExitStack() as stack:

        def run_handlers() -> None:
            if signal.SIGTERM in received:  # It may have come while the handlers were changed.
                _core.note_sigterm()
            for number, frame in received.items():
                handlers[number](number, frame)

        stack.callback(run_handlers)
        for number, handler in handlers.items():
            stack.callback(_set_handler, number, handler)
            _set_handler(number, received.setdefault)
        yield
