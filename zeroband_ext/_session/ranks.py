"""Agreement between an island's ranks, through the job's store.

It serves the few moments of set-up. It uses no process group, so no watchdog runs meanwhile.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from zeroband_ext._config.log import rank_log

PATIENCE_SECONDS = 10
REMOTE_ERRORS = {kind.__name__: kind for kind in (ValueError, TypeError, OSError)}
# A TCPStore drops a connection that sends it a value of over 8 MiB.
PIECE_BYTES = 4 << 20
# A longer part of a share is stored once, under its hash, however many ranks have it.
INLINE_BYTES = 256

T = TypeVar("T")


class Store(Protocol):
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...


def _encode(value: Any) -> str:
    """It is ASCII, so its length is that of its bytes."""
    return json.dumps(value, separators=(",", ":"))


def _put(store: Store, key: str, text: str) -> None:
    if len(text) > PIECE_BYTES:
        starts = range(0, len(text), PIECE_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{key}/{number}", text[start : start + PIECE_BYTES])
        text = f"#{len(starts)}"
    store.set(key, text)


def _get(store: Store, key: str) -> bytes:
    if not (text := store.get(key)).startswith(b"#"):
        return text
    return b"".join(store.get(f"{key}/{number}") for number in range(int(text[1:])))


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
    return json.loads(_get(store, key))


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

        def answer(first: int = other) -> None:
            """All at once, or each rank would add the pause between two of its polls."""
            for asks in (f"zeroband/asks/{each}" for each in range(first, size)):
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


def _name_of(text: str) -> str:
    return text if len(text) <= INLINE_BYTES else f"#{hashlib.sha256(text.encode()).hexdigest()}"


def distinct(shares: Iterable[T]) -> list[T]:
    """Of what `decide` is given, each object once, where it came last."""
    return list({id(each): each for each in reversed(list(shares))}.values())[::-1]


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
        """Rank 0 decides on every rank's share, and all get its decision, or the same error.

        Equal shares reach `decide` as one object, which it must not change.
        """
        return self.agree_in_parts(
            moment, lambda: [share()], lambda shares: decide([whole for [whole] in shares])
        )

    def agree_in_parts(
        self,
        moment: str,
        share: Callable[[], Sequence[Any]],
        decide: Callable[[list[list[Any]]], Any],
    ) -> Any:
        """As `agree`, for a share in parts. Each distinct part is stored and read only once."""
        store = self._store
        if store is None or self.size == 1:
            return json.loads(_encode(decide([json.loads(_encode(share()))])))
        self._agreements += 1
        prefix = str(self._agreements)
        parts: dict[str, Any] = {}  # By what stands for each in a rank's word.

        def read(key: str, rank: int) -> Any:
            who = f"rank {rank} of this island to reach {moment}"
            return fetch(store, f"{prefix}/{key}", who, self._seconds)

        def post(text: str) -> str:
            name = _name_of(text)
            if name != text and store.add(f"{prefix}/{name}/ranks", 1) == 1:
                _put(store, f"{prefix}/{name}", text)
            return name

        def share_of(rank: int) -> list[Any]:
            names = _value_of(read(str(rank), rank))
            for name in set(names) - parts.keys():
                parts[name] = read(name, rank) if name.startswith("#") else json.loads(name)
            return [parts[name] for name in names]

        def decision() -> Any:
            own = [parts.setdefault(_name_of(t), json.loads(t)) for t in map(_encode, share())]
            return decide([own, *map(share_of, range(1, self.size))])

        word = _attempt(decision if self.rank == 0 else lambda: [post(_encode(p)) for p in share()])
        _put(store, f"{prefix}/{self.rank}", _encode(word))
        return _value_of(read("0", 0))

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
