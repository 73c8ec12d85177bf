"""Replicas on one host share one outer state: see csrc/state/sharers.h. This finds them."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zeroband_ext import _core
from zeroband_ext._config.log import rank_log
from zeroband_ext._session import network
from zeroband_ext._session.ranks import PATIENCE_SECONDS, Ranks
from zeroband_ext._session.session import Session
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.selection import MOMENT


def _open(path: str, name: str) -> int:
    """Another process's memory file. In another container, that path is some other process's."""
    if not os.readlink(path).startswith(f"/memfd:{name}"):
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR | os.O_CLOEXEC)


def _firsts_of(keys: Sequence[Any]) -> list[int]:
    firsts: dict[Any, int] = {}
    return [firsts.setdefault(key, rank) for rank, key in enumerate(keys)]


def agree(ranks: Ranks, groups: Sequence[Sequence[int]]) -> _core.Sharers:
    """`groups` are the layout's. Ranks that are in the same ones hold the same shards."""
    name = f"zeroband-{secrets.token_hex(4)}"
    descriptor = os.memfd_create(name)
    try:
        own_groups = [number for number, group in enumerate(groups) if ranks.rank in group]
        key = identify(network.machine(), own_groups)
        offers = ranks.agree(MOMENT, lambda: [key, f"/proc/{os.getpid()}/fd/{descriptor}", name])
        first = _firsts_of([each[0] for each in offers])[ranks.rank]
        if first != ranks.rank:
            try:
                descriptor, unused = _open(*offers[first][1:]), descriptor
                os.close(unused)
            except OSError as error:
                rank_log.warning(
                    "this rank keeps an outer state of its own, as it cannot open rank %d's (%s). "
                    "Ranks share one if they have one user and one PID namespace",
                    *(first, error.strerror or "no such process"),
                )
                first = ranks.rank
        firsts = ranks.agree(MOMENT, lambda: first)
    except BaseException:
        os.close(descriptor)
        raise
    return _core.Sharers(descriptor, firsts if len(set(firsts)) < ranks.size else [], ranks.rank)


def own_parts(counts: Sequence[int], position: int, sharers: int) -> Iterator[tuple[int, slice]]:
    """One sharer's part of arrays with these counts of values: indices, each with a range."""
    total = sum(counts)
    begin, end = (total * (position + each) // sharers for each in (0, 1))
    for index, count in enumerate(counts):
        if max(begin, 0) < min(end, count):
            yield index, slice(max(begin, 0), min(end, count))
        begin, end = begin - count, end - count


class Wait:
    """A wait for the other ranks on this host. It is short, unless one has died or hangs."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._began = time.monotonic()
        self._told = False

    def goes_on(self) -> bool:
        """After a try that has failed. If the time is up, the island leaves the run."""
        session, waited = self._session, time.monotonic() - self._began
        if session.closed or not session.in_this_process or session.status()["failure"]["text"]:
            return False
        settings = session.settings
        if waited > (settings.heartbeat_timeout if session.terminating else settings.round_timeout):
            session.close()
            return False
        if waited > PATIENCE_SECONDS and not self._told:
            rank_log.info("waiting for another rank of this island on this host")
            self._told = True
        time.sleep(0.001)
        return True

    def until(self, attempt: Callable[[], bool]) -> bool:
        while not attempt():
            if not self.goes_on():
                return attempt()
        return True
