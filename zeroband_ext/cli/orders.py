"""Gives a run an order (csrc/protocol/orders.h), and sees it carried out."""

import contextlib
import getpass
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from zeroband_ext._config.log import printable
from zeroband_ext.cli.survey import Json, Surveyor

POLL_SECONDS = 0.2
REPEAT_SECONDS = 1
FIRST_LINE_SECONDS = 2
LONGEST_GAP_SECONDS = 60
# Finding a new coordinator can take this many heartbeat timeouts.
TIMEOUTS_PER_SEARCH = 2


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _asker() -> str:
    """As the asker says: any holder of the token is trusted."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user without a name.
        user = str(os.getuid())
    return printable(f"{user[:32]}@{socket.gethostname()[:64]}")


def new_order(kind: str, **fields: Any) -> Json:
    return {"kind": kind, "id": secrets.randbits(63) + 1, "by": _asker(), **fields}


def latest(raw: Json, kind: str, island: str = "") -> Json | None:
    return next((o for o in raw["orders"] if (o["kind"], o["island"]) == (kind, island)), None)


def is_taken(raw: Json, order: Json) -> bool:
    known = latest(raw, order["kind"], order.get("island", ""))
    return known is not None and known["id"] == order["id"]


def request(surveyor: Surveyor, **fields: Any) -> Json:
    """Of a run that has answered before, and may now be changing its coordinator."""
    deadline = time.monotonic() + TIMEOUTS_PER_SEARCH * surveyor.settings.heartbeat_timeout
    refusals = 0
    while True:
        try:
            return surveyor.request(**fields)
        except ConnectionError as error:
            # Where nothing listens any more, no coordinator is on its way either.
            causes = str(error).split("; ")
            refusals = refusals + 1 if all("refused" in each for each in causes) else 0
            if time.monotonic() > deadline or refusals * POLL_SECONDS > REPEAT_SECONDS:
                raise ConnectionError(f"the run has ended, or cannot be reached: {error}") from None
        time.sleep(POLL_SECONDS)


def _progress_of(raw: Json) -> list[int]:
    metrics = (each["metrics"] for each in raw["islands"])
    return [
        raw["state"]["id"],
        *(m["steps"] + m["bytes_received"] + m["bytes_fetched"] for m in metrics),
    ]


def wait_for(
    surveyor: Surveyor, what: str, done: Callable[[Json], bool], order: Json | None = None
) -> Json:
    """Repeats the order until `done`, for as long as the run makes progress."""
    began = moved = time.monotonic()
    next_line, progress = float(FIRST_LINE_SECONDS), None
    while True:
        raw = request(surveyor, order=order)
        if raw["refusal"]:
            raise ValueError(raw["refusal"])
        if done(raw):
            return raw
        if not raw["islands"]:
            raise ConnectionError(f"the run has ended, while this waited for {what}")
        now = time.monotonic()
        if progress != (progress := _progress_of(raw)):
            moved = now
        # The run itself goes on without a late island after that long.
        if now - moved > surveyor.settings.round_timeout + surveyor.settings.heartbeat_timeout:
            raise TimeoutError(f"gave up after ZEROBAND_ROUND_TIMEOUT of waiting for {what}")
        if now - began >= next_line:
            why = f"; the run waits for {raw['waiting']}" if raw["waiting"] else ""
            say(f"waiting for {what} ({now - began:.0f} s){why}")
            next_line += min(next_line, LONGEST_GAP_SECONDS)
        time.sleep(min(POLL_SECONDS + (now - began) / 20, REPEAT_SECONDS))


def give(surveyor: Surveyor, order: Json) -> Json:
    """Returns once every island has the order, so that no change of coordinator can lose it."""
    return wait_for(
        surveyor,
        "every island to have the order",
        lambda raw: is_taken(raw, order) and raw["orders_known"],
        order,
    )


@contextlib.contextmanager
def repeating(
    surveyor: Surveyor, order: Json, on_answer: Callable[[Json], None] = lambda _: None
) -> Iterator[None]:
    """For an order that lapses unless its command is still there."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(REPEAT_SECONDS):
            with contextlib.suppress(ConnectionError):
                on_answer(surveyor.request(order=order))

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
