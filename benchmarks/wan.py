"""Hosts on an emulated internet, each a network namespace. It needs root; see wan.cpp."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

CLONE_NEWNET = 0x40000000
SOURCE = Path(__file__).with_suffix(".cpp")
PROGRAM = SOURCE.parent.parent / "build" / "wan"
ANY_SIZE = 1 << 20


class UnavailableError(Exception):
    """This machine does not allow the emulator."""


def address_of(number: int) -> str:
    return f"10.77.0.{number}"


def enter(namespace: str) -> None:
    """Moves the calling thread, and those that it starts later."""
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def _ip(words: str) -> str:
    done = subprocess.run(["ip", *words.split()], capture_output=True, text=True)
    if done.returncode != 0:
        raise UnavailableError(f"`ip {words}` failed: {done.stderr.strip()}")
    return done.stdout


def _build() -> None:
    PROGRAM.parent.mkdir(exist_ok=True)
    with FileLock(PROGRAM.with_suffix(".lock")):
        if not PROGRAM.exists() or PROGRAM.stat().st_mtime < SOURCE.stat().st_mtime:
            subprocess.run(["c++", "-std=c++20", "-O2", SOURCE, "-o", PROGRAM], check=True)


class Wan(contextlib.AbstractContextManager["Wan"]):
    """Hosts are numbered from 1, and are made when first named."""

    def __init__(self) -> None:
        if not shutil.which("ip") or not os.access("/dev/net/tun", os.W_OK) or os.geteuid() != 0:
            raise UnavailableError("network namespaces need root, /dev/net/tun and iproute2")
        _build()
        self._names: dict[int, str] = {}
        self._forwarder = subprocess.Popen(
            [PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def _tell(self, *words: object) -> None:
        assert self._forwarder.stdin and self._forwarder.stdout
        print(*words, file=self._forwarder.stdin, flush=True)
        if (answer := self._forwarder.stdout.readline().strip()) != "ok":
            raise UnavailableError(f"the forwarder failed: {answer}")

    def _configure(self, verb: str, number: int, *words: object) -> None:
        self.host(number)
        self._tell(verb, number, *words)

    def host(self, number: int) -> str:
        """Returns its namespace."""
        if number not in self._names:
            name = f"zeroband-{self._forwarder.pid}-{number}"
            _ip(f"netns add {name}")
            self._names[number] = name
            self._tell("host", number, f"/run/netns/{name}")
            _ip(f"-n {name} address add {address_of(number)}/24 dev eth0")
            _ip(f"-n {name} address add fd77::{number}/64 dev eth0 nodad")
            _ip(f"-n {name} link set eth0 txqueuelen 10000 up")
            _ip(f"-n {name} link set lo up")
        return self._names[number]

    def link(self, number: int, megabits: float, round_trip: float = 0, loss: float = 0) -> None:
        self._configure("link", number, megabits * 1e6, round_trip / 2 * 1e6, loss)

    def queue(self, number: int, seconds: float) -> None:
        """On a very slow link, the usual 0.1 s would hold only one packet."""
        self._configure("queue", number, seconds)

    def limit_packets(self, number: int, longest: int) -> None:
        """For later connections. On a slow link one packet of 64 KB would be a silence."""
        _ip(f"-n {self.host(number)} link set eth0 gso_max_size {longest}")

    def firewall(self, number: int, mapped: dict[int, int] | None = None) -> None:
        """The host only dials out, except that each outer port leads to its inner one."""
        self._configure("firewall", number)
        for outer, inner in (mapped or {}).items():
            self._configure("map", number, outer, inner)

    def split(self, left: Iterable[int], right: Iterable[int], longest_packet: int = 0) -> None:
        for a, b in ((a, b) for a in left for b in right):
            self._configure("narrow", a, b, longest_packet)
            self._configure("narrow", b, a, longest_packet)

    def heal(self) -> None:
        self.split([*self._names], [*self._names], ANY_SIZE)

    def reset(self, number: int, everything: bool = False) -> None:
        """Resets the next connection on which the host sends data, or all that it has now."""
        self._configure("reset_all" if everything else "reset", number)

    def bytes_sent(self, number: int) -> int:
        """By the host so far, headers included."""
        [device] = json.loads(_ip(f"-n {self.host(number)} -json -stats link show eth0"))
        return int(device["stats64"]["tx"]["bytes"])

    def tap(self, path: Path) -> None:
        self._tell("tap", path)

    def __exit__(self, *_: object) -> None:
        self._forwarder.kill()
        self._forwarder.communicate()
        for name in self._names.values():
            _ip(f"netns delete {name}")
