"""`zeroband stop`. csrc/membership/steering.h describes its three parts."""

import argparse
import contextlib
import itertools
import re
import time
from pathlib import Path

from zeroband_ext._config.log import first_of
from zeroband_ext._export.model_file import Destination
from zeroband_ext.cli import export, orders, progress
from zeroband_ext.cli.survey import Json, Surveyor


def _default_path(run: str) -> Path:
    """It is never a file that is there already."""
    stem = re.sub(r"[^\w-]+", "_", run).strip("_-") or "run"
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"{stem}-model{ending}.safetensors") for ending in endings)
    return next(path for path in paths if not path.exists())


def _hold_last_round(surveyor: Surveyor, order: Json) -> Json:
    def is_over(raw: Json) -> bool:
        state, known = raw["state"], orders.latest(raw, "stop")
        if known and known["id"] == order["id"] and known["scope"] != state["epoch"] != 0:
            raise RuntimeError("the run has started again from another state; stop it again")
        return bool(state["end"]) or (state["stop"], state["stop_rounds"]) == (order["id"], 0)

    return orders.wait_for(surveyor, "the last round", is_over, order)


def _complete(surveyor: Surveyor, order: Json) -> None:
    """The islands leave as soon as they hear of it, and the coordinator may go with them."""
    completed = {**order, "standing": "completed"}
    raw = orders.request(surveyor, order=completed)
    deadline = time.monotonic() + orders.TIMEOUTS_PER_SEARCH * surveyor.settings.heartbeat_timeout
    while raw["islands"] and not raw["refusal"] and time.monotonic() < deadline:
        time.sleep(orders.POLL_SECONDS)
        try:
            raw = surveyor.request(order=completed)  # A new coordinator may not have it.
        except ConnectionError:
            return
    if raw["refusal"]:
        raise RuntimeError(f"the model has been written, but {raw['refusal']}")
    # Any other island has been started since.
    if names := [
        each["view"]["name"] for each in raw["islands"] if each["view"]["role"] == "active"
    ]:
        raise RuntimeError(f"the model has been written, but {first_of(names)} did not stop")


def main(arguments: argparse.Namespace) -> int:
    export.end_cleanly_on_signals()
    surveyor = Surveyor(arguments.address)
    raw, order = surveyor.request(), orders.new_order("stop")
    path = _default_path(raw["run"]) if arguments.out is None else export.path_of(arguments.out)
    with progress.shown() as show:
        destination = Destination(path, show)
        try:
            ended = (raw := _hold_last_round(surveyor, order))["state"]["end"]
            with orders.repeating(surveyor, order):
                exported = export.from_run(surveyor, raw, destination, 0 if ended else order["id"])
        except BaseException:
            with contextlib.suppress(ConnectionError):
                if not surveyor.request(order={**order, "standing": "withdrawn"})["refusal"]:
                    orders.say("the run has not been stopped, and trains on")
            raise
    export.announce(exported, destination)
    if ended:
        with contextlib.suppress(ConnectionError):
            surveyor.request(order={**order, "standing": "withdrawn"})
        print(
            f"the run has reached its own end, at step {ended}, so its scripts finish by themselves"
        )
        return 0
    _complete(surveyor, order)
    print("the run has stopped")
    return 0
