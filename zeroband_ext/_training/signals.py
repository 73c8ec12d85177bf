"""Keeps a script's signal handlers from running while the weights and the outer state disagree.

Scripts on spot machines save a checkpoint from a SIGTERM handler, and Python runs that between any
two statements. Blocking the signal would not do: another thread would receive it.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Those that schedulers, launchers and people send to ask for a checkpoint or an exit.
SIGNALS = [
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
]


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
            for number, frame in received.items():
                handlers[number](number, frame)

        stack.callback(run_handlers)
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, received.setdefault)
        yield
