"""Agreement between an island's ranks, through the job's store.

It serves the few moments of set-up. It uses no process group, so no watchdog runs meanwhile.
"""

import json
import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol

from zeroband_ext._config.log import rank_log

PATIENCE_SECONDS = 10
REMOTE_ERRORS = {kind.__name__: kind for kind in (ValueError, TypeError, OSError)}


class Store(Protocol):
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...


def fetch(
    store: Store, key: str, who: str, seconds: float, meanwhile: Callable[[], None] | None = None
) -> Any:
    """Polls, because Ctrl-C cannot interrupt a store's own wait."""
    began = time.monotonic()
    told = False
    while not store.check([key]):
        if meanwhile is not None:
            meanwhile()
        waited = time.monotonic() - began
        if waited > seconds:
            raise TimeoutError(f"gave up after ZEROBAND_ROUND_TIMEOUT of waiting for {who}")
        if waited > PATIENCE_SECONDS and not told:
            rank_log.info("waiting for %s", who)
            told = True
        time.sleep(min(0.001 + waited / 10, 0.1))
    return json.loads(store.get(key))


def fresh_prefix(store: Store, rank: int, size: int, seconds: float) -> str:
    """A key prefix that all ranks share, and that no earlier life of the job has used.

    torchrun's store outlives a restart, and its nodes may count restarts differently. So each
    rank takes only an answer to a number that it has just made up.
    """
    nonce = secrets.token_hex(8)
    moment = "of this job to reach init_process_group"
    if rank > 0:
        store.set(f"zeroband/asks/{rank}", nonce)
        prefix: str = fetch(store, f"zeroband/answers/{nonce}", f"rank 0 {moment}", seconds)
        store.set(f"{prefix}/heard/{rank}", "0")
        return prefix
    prefix = f"zeroband/{nonce}"
    for other in range(1, size):

        def answer(asks: str = f"zeroband/asks/{other}") -> None:
            if store.check([asks]):
                store.set(f"zeroband/answers/{store.get(asks).decode()}", json.dumps(prefix))

        fetch(store, f"{prefix}/heard/{other}", f"rank {other} {moment}", seconds, answer)
    return prefix


def _attempt(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": work()}
    except tuple(REMOTE_ERRORS.values()) as error:
        kind = next(name for name, each in REMOTE_ERRORS.items() if isinstance(error, each))
        return {"error": str(error), "kind": kind}


def _value_of(attempt: dict[str, Any]) -> Any:
    if "error" in attempt:
        raise REMOTE_ERRORS[attempt["kind"]](attempt["error"])
    return attempt["value"]


class Ranks:
    def __init__(self, store: Store | None, rank: int, size: int, seconds: float) -> None:
        """An island of one rank needs no store."""
        self._store = store
        self.rank = rank
        self.size = size
        self._seconds = seconds
        self._agreements = 0

    def agree(
        self, moment: str, share: Callable[[], Any], decide: Callable[[list[Any]], Any] = list
    ) -> Any:
        """Rank 0 decides on every rank's share, and all get its decision, or the same error."""
        store = self._store
        if store is None or self.size == 1:
            return json.loads(json.dumps(decide(json.loads(json.dumps([share()])))))
        self._agreements += 1

        def word_of(rank: int) -> Any:
            who = f"rank {rank} of this island to reach {moment}"
            return _value_of(fetch(store, f"{self._agreements}/{rank}", who, self._seconds))

        def decision() -> Any:
            own = json.loads(json.dumps(share()))
            return decide([own, *map(word_of, range(1, self.size))])

        word = _attempt(decision if self.rank == 0 else share)
        store.set(f"{self._agreements}/{self.rank}", json.dumps(word))
        return word_of(0)

    def all_come(self, topic: str, seconds: float, unless: str = "") -> bool:
        """True if every rank calls this with one topic in time; all that do get the same answer.

        It is for what only some ranks may do. `announce(unless)` on any rank ends the wait early.
        """
        store = self._store
        if store is None or self.size == 1:
            return True
        answer, deadline = f"{topic}/answer", time.monotonic() + seconds
        if store.add(f"{topic}/count", 1) == self.size:
            return store.compare_set(answer, "", "yes") == b"yes"
        while time.monotonic() < deadline and not (store.check([answer]) or self.announced(unless)):
            time.sleep(0.002)
        return store.compare_set(answer, "", "no") == b"yes"

    def announce(self, news: str) -> None:
        if self._store is not None and self.size > 1:
            self._store.set(f"news/{news}", "")

    def announced(self, news: str) -> bool:
        return self._store is not None and self._store.check([f"news/{news}"])
