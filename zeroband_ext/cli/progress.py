"""Shows how far an export is: as a bar on a terminal, and as a few lines in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from zeroband_ext._config.log import size_text
from zeroband_ext._export.model_file import Progress
from zeroband_ext.cli.orders import say

LINES = 10
LONGEST_GAP_SECONDS = 30


class _Lines:
    def __init__(self) -> None:
        self._part, self._said_at = -1, 0.0

    def __call__(self, done: int, total: int) -> None:
        part, now = LINES * done // max(total, 1), time.monotonic()
        if part != self._part or now - self._said_at > LONGEST_GAP_SECONDS:
            self._part, self._said_at = part, now
            say(f"exporting: {100 * done // max(total, 1)}% of {size_text(total)}")


@contextlib.contextmanager
def shown() -> Iterator[Progress]:
    if not (console := Console(stderr=True)).is_terminal:
        yield _Lines()
        return
    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn())
    columns_with_bar = "exporting", progress.BarColumn(), *columns, progress.TimeRemainingColumn()
    with progress.Progress(*columns_with_bar, console=console, transient=True) as bar:
        task = bar.add_task("", visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
