"""`zeroband status`"""

import argparse
import contextlib
import json
import time

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from zeroband_ext._config.log import printable
from zeroband_ext.cli import routes
from zeroband_ext.cli.survey import Json, Surveyor

REFRESH_SECONDS = 1
SHOWN_EVENTS = 8
PIPED_WIDTH = 160
STYLES = {"training": "green", "silent": "red", "late": "red", "waiting": "yellow"}


def _text(words: str, style: str = "") -> Text:
    """Names come from the network, so they are neither markup nor control codes."""
    return Text(printable(words), style)


def _row(island: Json) -> list[Text]:
    speed, waited = island["link_bytes_per_second"], island["seconds_waiting"]
    share = waited / island["seconds_running"] if island["seconds_running"] else 0
    return [
        _text(island["name"], "bold"),
        _text(island["state"], STYLES.get(island["state"], "")),
        _text(island["address"] or "dials out only"),
        _text(str(island["ranks"])),
        _text(str(island["steps"])),
        _text(f"{island['pseudo_gradient_norm']:.3g}"),
        _text(f"{speed * 8 / 1e6:.0f} Mbit/s" if speed else "-"),
        _text(f"{waited:.0f} s ({share:.0%})"),
    ]


def render(survey: Json) -> RenderableType:
    table = Table("island", "state", "address", box=box.SIMPLE_HEAD)
    for heading in ("ranks", "steps", "norm", "link", "waited"):
        table.add_column(heading, justify="right")
    for island in survey["islands"]:
        table.add_row(*_row(island))
    settings = (f"{k.removeprefix('ZEROBAND_')}={v}" for k, v in survey["settings"].items())
    waits = [{"name": "the run", **survey}, *survey["islands"]]
    return Group(
        _text(
            f"run {survey['run']}: round {survey['round']}, step {survey['global_step']}, "
            f"coordinated by {survey['coordinator'] or 'zeroband coordinator'}",
            "bold",
        ),
        _text(" ".join(settings), "dim"),
        table,
        *(
            _text(routes.describe(route), "red" if route["kind"] == "unreachable" else "")
            for route in survey["routes"]
            if route["kind"] not in ("direct", "unused")
        ),
        *(
            _text(f"{w['name']} waits for {w['waiting_for']}", "yellow")
            for w in waits
            if w["waiting_for"]
        ),
        *(
            _text(f"{e['seconds_ago']:6.0f} s ago  {e['text']}")
            for e in survey["events"][-SHOWN_EVENTS:]
        ),
    )


def main(arguments: argparse.Namespace) -> int:
    surveyor = Surveyor(arguments.address)
    survey = surveyor.ask()
    console = Console()
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    in_place = arguments.watch and console.is_terminal and not arguments.json
    with (
        Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live
    ):
        while True:
            if arguments.json:
                print(json.dumps(survey), flush=True)
            else:
                shown = _text(survey["error"], "red") if "error" in survey else render(survey)
                live.update(shown, refresh=True) if live else console.print(shown)
            if not arguments.watch:
                return 0
            time.sleep(REFRESH_SECONDS)
            try:
                survey = surveyor.ask()
            except ConnectionError as error:
                survey = {"error": str(error)}
