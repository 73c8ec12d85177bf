"""Logs the run's news, and whom a long wait is for, from a thread of its own.

That thread also passes on the island's figures, by which the others see that it is taking steps.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from zeroband_ext import _core
from zeroband_ext._config.log import log, printable, rank_log

POLL_SECONDS = 0.2
FIRST_LINE_SECONDS = 2.0
LONGEST_GAP_SECONDS = 60.0


@dataclass
class Metrics:
    """As in csrc/protocol/status.h."""

    steps: int = 0
    seconds_waiting: float = 0
    seconds_running: float = 0
    round_seconds: float = 0
    step_seconds: float = 0
    waiting_share: float = 0
    numbers: dict[str, dict[str, Any]] = field(default_factory=dict)

    def as_json(self) -> str:
        return json.dumps({**vars(self), "numbers": list(self.numbers.values())})


class Reporter:
    def __init__(
        self, status: Callable[[], dict[str, Any]], core: _core.Session, metrics: Metrics
    ) -> None:
        self.on_poll: Callable[[], None] = lambda: None
        self._status = status
        self._core = core
        self._metrics = metrics
        self._waiting = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="zeroband-log", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait that is no operation of the core's."""
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self.log_events()

    def log_events(self) -> None:
        for event in json.loads(self._core.take_events()):
            write = log.warning if event["severity"] == "warning" else log.info
            write("%s", printable(event["text"]))

    def _run(self) -> None:
        wait, since, next_line = None, 0.0, 0.0
        while not self._stopped.wait(POLL_SECONDS):
            self.log_events()
            _core.watch_sigterm()  # The script may have installed a handler since the last wait.
            self._core.set_metrics(self._metrics.as_json())
            self.on_poll()
            status = self._status()
            busy = status["busy"] or self._waiting
            current = status["operations"] if busy else None
            if current != wait:
                wait, since, next_line = current, time.monotonic(), FIRST_LINE_SECONDS
            waited = time.monotonic() - since + POLL_SECONDS
            if busy and waited >= next_line and _log_wait(status, waited):
                next_line = waited + min(waited, LONGEST_GAP_SECONDS)


def _log_wait(status: dict[str, Any], seconds: float) -> bool:
    if within := status["waiting_within_island"]:
        rank_log.info("waiting for %s (%.0f s)", within, seconds)
    elif awaited := printable(status["waiting"]):
        fraction = status["fraction"]
        progress = f", {fraction:.0%} received" if 0 < fraction < 1 else ""
        log.info("waiting for %s (%.0f s%s)", awaited, seconds, progress)
    return bool(status["waiting_within_island"] or status["waiting"])
