"""Parsers for settings as people type them. Each raises ValueError with what it accepts."""

import ipaddress
import math
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

SECONDS_IN = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
LONGEST_SECONDS = 20 * 24 * 3600  # Milliseconds must fit 32 bits.


class Address(NamedTuple):
    host: str
    port: int  # 0 if none was given.

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host


class Period(NamedTuple):
    """H: one of the two is 0."""

    steps: int = 0
    seconds: float = 0

    def __str__(self) -> str:
        return str(self.steps) if self.steps else f"{self.seconds:g}s"


class Part(NamedTuple):
    """One of several disjoint parts of the data."""

    number: int  # From 0.
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


def flag(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0 (also true, false, yes, no, on, off)")
    return word in ("1", "true", "yes", "on")


def whole(least: int, most: int = 2**53) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"\+?[0-9]+(_[0-9]+)*", str(value)) or not least <= int(value) <= most:
            span = f"from {least} to {most}" if most < 2**53 else f"of at least {least}"
            raise ValueError(f"a whole number {span}")
        return int(value)

    return parse


def number(accepts: Callable[[float], bool], described: str) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            parsed = float(str(value))
        except ValueError:
            parsed = math.nan
        if not (math.isfinite(parsed) and accepts(parsed)):
            raise ValueError(described)
        return parsed

    return parse


def choice(*words: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value).lower() not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return str(value).lower()

    return parse


def name(value: Any) -> str:
    text = str(value)
    if len(text) > 100 or not text.isprintable():
        raise ValueError("a name of at most 100 printable characters")
    return text


def seconds(value: Any) -> float:
    text = f"{value.total_seconds():f}" if isinstance(value, timedelta) else str(value).lower()
    found = re.fullmatch(rf"([0-9]*\.?[0-9]+) *({'|'.join(SECONDS_IN)})?", text)
    total = float(found[1]) * SECONDS_IN[found[2] or "s"] if found else 0
    if not 0.001 <= total <= LONGEST_SECONDS:
        raise ValueError("a time such as 10, 10s, 500ms, 5m or 1h, of at most 20 days")
    return total


def timeout(value: Any) -> float:
    if seconds(value) < 0.2:
        raise ValueError("a time of at least 200ms")
    return seconds(value)


def period(value: Any) -> Period:
    try:
        if isinstance(value, timedelta) or str(value)[-1].isalpha():
            return Period(seconds=seconds(value))
        return Period(steps=whole(1)(value))
    except ValueError:
        raise ValueError("a number of steps, at least 1, or a time such as 90s or 5m") from None


def host_and_port(value: Any) -> Address:
    text = re.sub(r"(?i)^tcp://", "", str(value).strip()).removesuffix("/")
    if text.count(":") > 1 and not text.startswith("["):
        text = f"[{text}]"
    found = re.fullmatch(r"(?:\[([^]]+)\]|([\w-][\w.-]*))(?::([0-9]{1,5}))?", text, re.ASCII)
    try:
        if found is None or not 0 < int(found[3] or 1) < 65536:
            raise ValueError
        host = str(ipaddress.IPv6Address(found[1])) if found[1] else found[2].lower()
        host.encode("idna")
    except ValueError:
        raise ValueError("host, host:port or [IPv6]:port, with a port up to 65535") from None
    return Address(host, int(found[3] or 0))


def addresses(value: Any) -> tuple[Address, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    try:
        found = [host_and_port(part) for part in parts if str(part).strip()]
    except (TypeError, ValueError):
        found = []
    if not found or not all(address.port for address in found):
        raise ValueError("host:port or [IPv6]:port with a port up to 65535, or several with commas")
    return tuple(dict.fromkeys(found))


def island_size(value: Any) -> int | str:
    try:
        return "node" if str(value).lower() == "node" else whole(1)(value)
    except ValueError:
        raise ValueError("a number of ranks, or node") from None


def part(value: Any) -> Part:
    found = re.fullmatch(r"([0-9]{1,6}) */ *([0-9]{1,6})", str(value))
    if found is None or int(found[1]) >= int(found[2]):
        raise ValueError("i/n for part i of n, counted from 0, such as 0/2 and 1/2")
    return Part(int(found[1]), int(found[2]))
