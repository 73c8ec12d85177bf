"""Bar charts of the benchmarks' rows."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import Row

OURS, OTHERS = "#2f6fde", "#98a2b3"


def _bars(axes: Axes, values: dict[str, float], form: str) -> None:
    colours = [OURS if name.startswith(("zeroband", "int")) else OTHERS for name in values]
    axes.bar_label(axes.barh([*values], [*values.values()], color=colours), fmt=form, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def _wan(rows: Sequence[Row], path: Path) -> None:
    lines = math.ceil(len(rows) / 2)
    figure = Figure((9, 2.5 * lines), layout="constrained")
    for number, row in enumerate(rows, 1):
        axes = figure.add_subplot(lines, 2, number)
        times = {k: v for k, v in row.items() if k not in ("case", "limit", "of the limit")}
        _bars(axes, times, "%.2f")
        axes.axvline(row["limit"], color="black", linestyle=":", linewidth=1)
        axes.set_title(row["case"], fontsize=10)
    figure.supxlabel("seconds; the dotted line is float32 bytes / link rate", fontsize=10)
    figure.savefig(path)


def _training(rows: Sequence[Row], path: Path) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.subplots()
    _bars(axes, {row["run"]: row["training, %"] for row in rows}, "%.1f")
    for bar, row in zip(axes.patches, rows, strict=True):
        bar.set_color(OTHERS if "fixed" in row["run"] or "torchft" in row["run"] else OURS)
    axes.set_xlabel("% of the time spent training")
    figure.savefig(path)


def _time_to_loss(rows: Sequence[Row], path: Path) -> None:
    figure = Figure((9, 4), layout="constrained")
    links = dict.fromkeys(row["link"] for row in rows)
    for axes, link in zip(figure.subplots(1, len(links), sharey=True), links, strict=True):
        curves = {row["run"]: row["curve"] for row in rows if row["link"] == link}
        for name, curve in curves.items():
            width = 2.5 if name.startswith("zeroband") else 1
            axes.plot(*zip(*curve, strict=True), ".-", linewidth=width, label=name)
        for target in {row["target"] for row in rows}:
            axes.axhline(target, color="black", linestyle=":", linewidth=1)
        axes.set(title=link, xscale="log", xlabel="seconds")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("final validation loss")
    handles, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=len(names), fontsize=8)
    figure.savefig(path)


PLOTS = {"wan": _wan, "training": _training, "time_to_loss": _time_to_loss}
