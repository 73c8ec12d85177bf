"""`zeroband run`: several islands on this machine, each a torchrun of its own."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import BinaryIO, TextIO

from torch.distributed.run import get_args_parser

from zeroband_ext._config import settings as _settings
from zeroband_ext._config.values import Address
from zeroband_ext._session import network
from zeroband_ext._session.session import PROGRESS_FILE_VARIABLE
from zeroband_ext._torch import devices
from zeroband_ext.cli import coordinator

# torchrun gives its workers this long after SIGTERM, unless it is told otherwise.
SHUTDOWN_SECONDS = 30
MARGIN_SECONDS = 10
POLL_SECONDS = 0.05
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _add_own_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--islands", type=int, default=2, help="how many (default: 2)")
    parser.add_argument(
        "--nproc-per-island", "--nproc_per_island", help="ranks in each island (default: 1)"
    )
    return parser


def _parse(words: list[str]) -> tuple[int, str, list[str], int]:
    """Returns the number of islands, the ranks of each, torchrun's arguments, and its grace."""
    own = _add_own_flags(
        argparse.ArgumentParser(
            prog="zeroband run",
            usage="%(prog)s [--islands N] [--nproc-per-island N] [torchrun's flags] SCRIPT [ARGS]",
            description="{island} in any argument becomes island0, island1 and so on.",
            allow_abbrev=False,
        )
    )
    if words[:1] in (["-h"], ["--help"]):
        own.parse_args(words)
    whole = _add_own_flags(get_args_parser())
    whole.prog, whole.usage, whole.allow_abbrev = own.prog, own.usage, False
    parsed = whole.parse_args(words)
    script_at = len(words) - len(parsed.training_script_args) - 1
    _, flags = own.parse_known_args(words[:script_at])
    if parsed.islands < 1:
        raise ValueError(f"--islands is {parsed.islands}; it accepts a whole number of at least 1")
    ranks = parsed.nproc_per_island or parsed.nproc_per_node
    local = ["--standalone", "--local-addr", network.LOOPBACK]
    grace = getattr(parsed, "shutdown_timeout", None)
    if grace is None:
        grace = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", SHUTDOWN_SECONDS))
    arguments = [*local, *flags, "--nproc-per-node", ranks, *words[script_at:]]
    return parsed.islands, ranks, arguments, grace


def divide_gpus(visible: Sequence[str], islands: int, ranks: int = 1) -> list[str]:
    """Equal shares. With too few, islands share GPUs, which the ranks of one cannot under NCCL."""
    each = min(len(visible), max(ranks, len(visible) // islands))
    return [
        ",".join(visible[(island * each + i) % len(visible)] for i in range(each))
        for island in range(islands)
    ]


def _share_out_gpus(islands: int, ranks: int) -> list[str]:
    """Says, before anything starts, what the machine lacks."""
    visible = devices.visible()
    if 0 < len(visible) < ranks:
        note = (
            f"each island of {ranks} ranks needs {ranks} GPUs to train on them, and this machine "
            f"shows {len(visible)}: use --nproc-per-island {len(visible)}, unless the script "
            "trains on the CPU"
        )
        print(f"[zeroband] WARNING: {note}", file=sys.stderr)
    elif 0 < len(visible) < islands * ranks:
        note = f"{islands * ranks} ranks share {len(visible)} GPUs, so islands share their memory"
        print(f"[zeroband] {note}", file=sys.stderr)
    return divide_gpus(visible, islands, ranks) if visible else []


class Job:
    """One island's torchrun."""

    def __init__(self, name: str, arguments: list[str], environment: dict[str, str]) -> None:
        self.name = name
        self._progress = Path(environment[PROGRESS_FILE_VARIABLE])
        self._progress.touch()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run"]
            + [word.replace("{island}", name) for word in arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        pipes = ((self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr))
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True) for pair in pipes
        ]
        for relay in self._relays:
            relay.start()

    def _relay(self, source: BinaryIO, target: TextIO) -> None:
        for line in source:
            with contextlib.suppress(BrokenPipeError):
                target.buffer.write(f"[{self.name}] ".encode() + line.removesuffix(b"\n") + b"\n")
                target.buffer.flush()

    def reached(self, stage: str) -> bool:
        return stage in self._progress.read_text().split()

    def problem(self) -> str | None:
        if status := self.process.poll():
            return f"{self.name} failed with exit status {status}"
        if status == 0 and not self.reached("joined"):
            return (
                f"{self.name} never joined the run; its script must call "
                'dist.init_process_group with "zeroband" or no backend, or with "nccl" or "gloo" '
                "unless ZEROBAND_REPLACE is 0"
            )
        return None

    def clear_away(self) -> None:
        """torchrun's workers have sessions of their own, so they are known by their environment."""
        mark = f"{PROGRESS_FILE_VARIABLE}={self._progress}".encode()
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if mark in environ.read_bytes().split(b"\0"):
                    os.kill(int(environ.parent.name), signal.SIGKILL)
        self.process.wait()
        for relay in self._relays:
            relay.join(MARGIN_SECONDS)


def _supervise(jobs: list[Job], signals: list[int]) -> list[str]:
    """Returns what went wrong. A run that has started goes on without an island that fails."""
    while not signals and any(job.process.poll() is None for job in jobs):
        if any(job.problem() for job in jobs) and not any(job.reached("started") for job in jobs):
            break
        time.sleep(POLL_SECONDS)
    return [problem for job in jobs if (problem := job.problem())]


def _stop(jobs: list[Job], signals: list[int], grace: int) -> None:
    heard, deadline = len(signals), time.monotonic() + grace + MARGIN_SECONDS
    for job in jobs:
        job.process.send_signal(signals[0] if signals else signal.SIGTERM)
    # Only Ctrl-C cuts the grace short: schedulers and wrappers may well send SIGTERM twice.
    while time.monotonic() < deadline and signal.SIGINT not in signals[heard:]:
        if all(job.process.poll() is not None for job in jobs):
            break
        time.sleep(POLL_SECONDS)
    for job in jobs:
        job.clear_away()


def main(words: list[str]) -> int:
    islands, ranks, arguments, grace = _parse(words)
    settings = _settings.resolve()
    if settings.island_size is not None:
        raise ValueError("ZEROBAND_ISLAND_SIZE cuts a job that torchrun starts; unset it here")
    shared = {
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "ZEROBAND_DEFAULT": "1",
    }
    if _settings.from_environment("replace") is None:
        shared["ZEROBAND_REPLACE"] = "1"
    shared["ZEROBAND_MIN_ISLANDS"] = str(settings.min_islands or islands)
    hosted = None
    if not settings.coordinator:
        listener = network.listen(network.LOOPBACK, 0)
        address = Address(network.LOOPBACK, listener.getsockname()[1])
        hosted = coordinator.host(listener, address, settings)
        shared["ZEROBAND_COORDINATOR"] = str(address)
        print(f"[zeroband] watch this run with: zeroband status {address}", file=sys.stderr)
    gpus = _share_out_gpus(islands, int(ranks) if ranks.isdecimal() else 1)
    jobs: list[Job] = []
    signals: list[int] = []

    def on_signal(number: int, _: FrameType | None) -> None:
        signals.append(number)

    for number in STOP_SIGNALS:
        signal.signal(number, on_signal)
    with tempfile.TemporaryDirectory(prefix="zeroband-") as folder:
        try:
            for index in range(islands):
                name = f"island{index}"
                own = {PROGRESS_FILE_VARIABLE: f"{folder}/{name}"}
                own["ZEROBAND_ISLAND"] = f"{settings.island}-{name}" if settings.island else name
                if gpus:
                    own[devices.variable()] = gpus[index]
                if settings.port and ranks.isdecimal():
                    own["ZEROBAND_PORT"] = str(settings.port + index * int(ranks))
                jobs.append(Job(name, arguments, {**shared, **own}))
            problems = _supervise(jobs, signals)
        finally:
            _stop(jobs, signals, grace)
            del hosted
    for problem in problems:
        print(f"zeroband run: {problem}", file=sys.stderr)
    return 128 + signals[0] if signals else int(bool(problems))
