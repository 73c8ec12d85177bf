"""Refuses a model whose outer state would not fit in a host's memory, before any is taken."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._config.settings import Settings
from zeroband_ext._session import network
from zeroband_ext._session.session import Session
from zeroband_ext._training import staging
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.selection import MOMENT

STATE_BYTES = 8  # For each value.
PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _room_in_cgroups() -> Iterator[int]:
    """A container's limit, or a job's. What is only a cache of files counts as free."""
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        names = ("limit_in_bytes", "usage_in_bytes") if controllers else ("max", "current")
        prefix = "total_" if controllers else ""
        for group in (Path(path), *Path(path).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            try:
                limit, used, stat = ((folder / f"memory.{n}").read_text() for n in (*names, "stat"))
            except OSError:
                continue
            if limit.strip().isdigit():
                cache = sum(_field(stat, f"{prefix}{each}_file") for each in ("active", "inactive"))
                yield int(limit) - int(used) + cache


def available() -> int:
    info = (PROC / "meminfo").read_text()
    memory, swap = (1024 * _field(info, name) for name in ("MemAvailable", "SwapFree"))
    return min([memory, *_room_in_cgroups()]) + swap


def _needed(settings: Settings, slots: Sequence[Slot]) -> tuple[int, int]:
    """The least bytes that rounds take for these, and of those the state's."""
    values = sum(slot.shard.count for slot in slots)
    state = STATE_BYTES * values if settings.mode == "diloco" else 0
    in_rounds = _core.encoded_bytes(getattr(_core.Codec, settings.codec), values)
    for slot in slots:
        tensor = slot.local_parameter.parameter
        copies = 2 if settings.overlap or settings.mode == "dpu" else int(not tensor.is_cpu)
        in_rounds += copies * slot.shard.count * staging.host_dtype(tensor).itemsize
    return state + in_rounds // settings.fragments, state


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def check(session: Session, settings: Settings, slots: Sequence[Slot], sharers: int) -> None:
    """Every rank raises the same error."""
    total, state = (each // sharers for each in _needed(settings, slots))

    def tightest(ranks: list[list[Any]]) -> list[int]:
        totals: Counter[str] = Counter()
        states: Counter[str] = Counter()
        for host, own_total, own_state, _ in ranks:
            totals[host] += own_total
            states[host] += own_state
        hosts = ([totals[h], states[h], room, rank] for rank, (h, *_, room) in enumerate(ranks))
        return min(hosts, key=lambda each: (each[2] - each[0], each[3]))

    total, state, room, rank = session.ranks.agree(
        MOMENT, lambda: [network.machine(), total, state, available()], tightest
    )
    if total > room:
        raise session.failure(
            f"rounds need at least {_size(total)} of host memory on the host of rank {rank}, and "
            f"{_size(room)} is free there. Shard the model over more hosts, raise the job's memory "
            "limit or ZEROBAND_FRAGMENTS, or train fewer parameters"
        )
    if total + state > room:
        log.warning(
            "the host of rank %d has %s of memory free. Rounds fit in that, but a checkpoint or "
            "taking the run's state needs %s in all",
            *(rank, _size(room), _size(total + state)),
        )
