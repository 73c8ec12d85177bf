"""Logging. `log` speaks for the island, from its rank 0; `rank_log` speaks on every rank."""

import logging
import sys
from collections.abc import Collection

log = logging.getLogger("zeroband")
rank_log = log.getChild("rank")


def _mark(record: logging.LogRecord) -> None:
    """A script's own format may show neither the logger's name nor the level."""
    kind = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
    record.msg = f"[zeroband] {kind}{record.msg}"


class _Stderr(logging.Handler):
    """Prints unless the script has set up logging itself, which would print each line twice."""

    def emit(self, record: logging.LogRecord) -> None:
        _mark(record)  # The script's handlers get the same record after this one.
        if not logging.getLogger().handlers:
            sys.stderr.write(f"{record.getMessage()}\n")


log.addHandler(_Stderr())


def configure(level_name: str, rank: int) -> None:
    level = getattr(logging, level_name.upper())
    log.setLevel(level if rank == 0 else max(level, logging.ERROR))
    rank_log.setLevel(level)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def first_of(names: Collection[str]) -> str:
    first = printable(min(names))
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more"


def size_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def printable(text: str) -> str:
    """Text from the network must not move a terminal's cursor."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
