"""`zeroband export`"""

import argparse
import contextlib
import signal
import sys
import threading
from pathlib import Path

from zeroband_ext._config import values
from zeroband_ext._config.log import counted, printable, size_text
from zeroband_ext._export.live import IslandExport
from zeroband_ext._export.model_file import Destination, Exported
from zeroband_ext._export.wire import ExportError
from zeroband_ext.cli import orders, progress
from zeroband_ext.cli.survey import Json, Surveyor

MOST_TRIES = 4
MOST_RELAYS = 8


def end_cleanly_on_signals() -> None:
    """So that no partial file stays. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _knows_its_islands(raw: Json) -> bool:
    """A new coordinator chooses no state while it waits for some of them."""
    return bool(raw["policy"]) or not raw["waiting"]


def _holders(raw: Json) -> list[Json]:
    """The islands that have the run's state, the best first."""

    def merit(island: Json) -> tuple[bool, bool, float]:
        speed = island["metrics"]["bytes_per_second"]
        return island["activity"] == "silent", not island["view"]["accepts"], -speed

    views = (each["view"] for each in sorted(raw["islands"], key=merit))
    return [view for view in views if view["role"] == "active" and not view["behind"]]


def _from_island(surveyor: Surveyor, island: Json, destination: Destination, stop: int) -> Exported:
    order, gone = orders.new_order("serve", island=island["name"]), threading.Event()

    def watch(raw: Json) -> None:
        is_listed = any(each["view"]["id"] == island["id"] for each in raw["islands"])
        if _knows_its_islands(raw) and not is_listed:
            gone.set()

    orders.request(surveyor, order=order)
    relays, seconds = surveyor.addresses[:MOST_RELAYS], surveyor.settings.round_timeout
    try:
        with orders.repeating(surveyor, order, watch):
            export = IslandExport(
                island, relays, surveyor.access, seconds, lambda: not gone.is_set()
            )
            return export.run(destination, stop)
    except ConnectionAbortedError:
        raise ConnectionError("it has left the run") from None
    finally:
        with contextlib.suppress(ConnectionError):
            surveyor.request(order={**order, "standing": "withdrawn"})


def from_run(surveyor: Surveyor, raw: Json, destination: Destination, stop: int = 0) -> Exported:
    """It begins again on another island if one fails."""
    tried: list[int] = []
    problem = ""
    while holders := _holders(raw) if raw["policy"] else []:
        island = min(holders, key=lambda each: tried.count(each["id"]))
        if problem:
            orders.say(f"{problem}. Beginning again, from {island['name']}")
        tried.append(island["id"])
        try:
            return _from_island(surveyor, island, destination, stop)
        except (ConnectionError, ExportError) as error:
            problem = f"the export from {island['name']} has failed: {error}"
            if getattr(error, "lasting", False) or len(tried) == MOST_TRIES:
                raise RuntimeError(f"{problem}. Nothing was written") from None
        try:
            raw = orders.wait_for(surveyor, "a coordinator", _knows_its_islands)
        except ConnectionError:
            break
    if problem:
        raise RuntimeError(
            f"the run has ended in the middle of the export, or is out of reach ({problem}). "
            "Nothing was written; export one of its checkpoints"
        )
    raise RuntimeError("no island has the run's model: it has not begun to train, or has ended")


def announce(exported: Exported, destination: Destination) -> None:
    for note in exported.notes:
        orders.say(f"WARNING: {note}")
    size = f"{counted(exported.tensors, 'tensor')}, {size_text(exported.nbytes)}"
    print(printable(f"wrote {destination.path}: {size}; {exported.origin}"), flush=True)


def path_of(text: str) -> Path:
    if not text.strip():
        raise ValueError("a path is empty")
    if text.endswith("/") and not Path(text).expanduser().is_dir():
        raise ValueError(f"there is no folder {text}")
    return Path(text).expanduser()


def _checkpoint_at(source: str | None) -> Path | None:
    """None for a run's address."""
    if source is None:
        return None
    if (path := path_of(source) if "://" not in source else Path(source)).exists():
        return path
    try:
        values.addresses(source)
    except ValueError:
        raise ValueError(f"{source} is no file or folder, and no address as host:port") from None
    return None


def main(arguments: argparse.Namespace) -> int:
    end_cleanly_on_signals()
    source = _checkpoint_at(arguments.source)
    with progress.shown() as show:
        destination = Destination(path_of(arguments.out), show)
        if source is None:
            surveyor = Surveyor(arguments.source)
            exported = from_run(surveyor, surveyor.request(), destination)
        else:
            orders.say(f"reading and checking {source}")
            from zeroband_ext._export import checkpoint  # It imports torch.

            exported = checkpoint.export(source, destination)
    announce(exported, destination)
    return 0
