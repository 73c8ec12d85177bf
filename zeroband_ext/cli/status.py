"""`zeroband status`"""

import argparse
import contextlib
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from zeroband_ext._config.log import printable
from zeroband_ext.cli import routes, summary
from zeroband_ext.cli.survey import Json, Surveyor

REFRESH_SECONDS = 1
SHOWN_EVENTS = 8
PIPED_WIDTH = 160
SHOWN_ROUTES = 15
PLOT_WIDTH = 40
BARS = "▁▂▃▄▅▆▇█"
PLAIN_BARS = "_.-~=+*#"
STYLES = {"training": "green", "silent": "red", "late": "red", "waiting": "yellow"}

Points = Sequence[Sequence[float]]  # Of a step and a value.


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
        _text(routes.rate_text(speed) if speed else "-"),
        _text(f"{waited:.{0 if waited >= 10 else 1}f} s ({share:.0%})"),
    ]


def _plot(points: Points, everything: Points, bars: str) -> str:
    """Over the run's steps, on the scale of all islands' points."""
    (first, last), (low, high) = ((min(axis), max(axis)) for axis in zip(*everything, strict=True))
    width = min(PLOT_WIDTH, len({step for step, _ in everything}), 2 * len(points))
    columns = defaultdict(list)
    for step, value in points:
        columns[round((width - 1) * _part(step, first, last))].append(_part(value, low, high))
    text, bar = "", " "
    for column in range(max(columns) + 1):
        if column in columns:
            bar = bars[round((len(bars) - 1) * statistics.fmean(columns[column]))]
        text += bar
    return text


def _part(value: float, low: float, high: float) -> float:
    """In halves, so that the largest floats do not overflow."""
    return (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5


def _numbers(survey: Json, bars: str) -> Iterator[Table]:
    table = Table("reported", "island", box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("latest", justify="right")
    table.add_column("over the run", no_wrap=True)
    table.add_column("range")
    for name in dict.fromkeys(name for each in survey["islands"] for name in each["reported"]):
        history = survey["history"].get(name, {})
        everything = [point for points in history.values() for point in points]
        for island in (each for each in survey["islands"] if name in each["reported"]):
            value, points = island["reported"][name], history.get(island["name"])
            values = [each for _, each in points or ()]
            table.add_row(
                _text(name, "bold"),
                _text(island["name"]),
                _text("not finite", "red") if value is None else _text(f"{value:.5g}"),
                _text(_plot(points, everything, bars) if points else ""),
                _text(f"{min(values):.4g} to {max(values):.4g}" if values else "", "dim"),
            )
    if table.rows:
        yield table


def _routes(survey: Json) -> Iterator[Text]:
    """With many islands, those that are not direct come first, and then the slowest."""
    used = [route for route in survey["routes"] if route["kind"] != "unused"]
    indirect = [route for route in used if route["kind"] != "direct"]
    direct = [route for route in used if route["kind"] == "direct"]
    direct.sort(key=lambda route: route["bytes_per_second"] or math.inf)
    shown = indirect + direct[: max(SHOWN_ROUTES - len(indirect), 0)]
    for route in shown:
        style = "red" if route["kind"] == "unreachable" else ""
        yield _text(routes.describe_with_speed(route), style)
    if len(shown) < len(used):
        yield _text(f"and {len(used) - len(shown)} more that are direct; --json has all", "dim")


def render(survey: Json, bars: str = BARS) -> RenderableType:
    headlines = Table.grid(padding=(0, 2))
    for heading, line in summary.lines(survey).items():
        headlines.add_row(_text(heading, "bold"), _text(line))
    table = Table("island", "state", "address", box=box.SIMPLE_HEAD)
    for heading in ("ranks", "steps", "norm", "link", "waited"):
        table.add_column(heading, justify="right")
    for island in survey["islands"]:
        table.add_row(*_row(island))
    return Group(
        _text(
            f"run {survey['run']}: round {survey['round']}, step {survey['global_step']}, "
            f"coordinated by {survey['coordinator'] or 'zeroband coordinator'}",
            "bold",
        ),
        _text(summary.settings_text(survey), "dim"),
        headlines,
        table,
        *(each for numbers in _numbers(survey, bars) for each in (numbers, "")),
        *_routes(survey),
        *(_text(line, "yellow") for line in summary.waits(survey)),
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
    bars = PLAIN_BARS if console.options.ascii_only else BARS
    in_place = arguments.watch and console.is_terminal and not arguments.json
    with (
        Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live
    ):
        while True:
            if arguments.json:
                print(json.dumps(survey), flush=True)
            else:
                shown = _text(survey["error"], "red") if "error" in survey else render(survey, bars)
                live.update(shown, refresh=True) if live else console.print(shown)
            if not arguments.watch:
                return 0
            time.sleep(REFRESH_SECONDS)
            try:
                survey = surveyor.ask()
            except ConnectionError as error:
                survey = {"error": str(error)}
