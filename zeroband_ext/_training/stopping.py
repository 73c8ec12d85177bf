"""Stands still for `zeroband stop`, from its last round until the command has the model."""

import time
from collections.abc import Callable

from zeroband_ext._config.log import log
from zeroband_ext._session.session import SIGNAL_PERIOD_SECONDS, Session


def _is_in_force(session: Session, stop: int) -> bool:
    """Ranks need not consult: a stop that has been withdrawn is never completed."""
    order = session.latest_order("stop")
    return order is not None and order["id"] == stop and order["standing"] != "withdrawn"


def stand_still(session: Session, stop: int, before_exit: Callable[[], None]) -> None:
    """Raises SystemExit(0) if the stop is completed, and returns if it is withdrawn.

    The coordinator withdraws a stop whose command has fallen silent, so the wait has an end.
    """
    if not _is_in_force(session, stop):
        return
    log.info("all islands have the same weights; standing still until they have been exported")
    began = time.monotonic()
    session.standing_still_for = stop
    try:
        while _is_in_force(session, stop) and not session.terminating:
            if (failure := session.status()["failure"])["text"]:
                if failure["cause"] == "stopped":
                    before_exit()
                raise session.failure(**failure)
            time.sleep(SIGNAL_PERIOD_SECONDS)
    finally:
        session.standing_still_for = 0
        session.seconds_waiting += time.monotonic() - began
