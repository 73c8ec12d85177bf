"""One rank's connection to a run: the core's handle, and what Python keeps beside it."""

import json
import math
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from zeroband_ext import _core
from zeroband_ext._config.log import log, printable, rank_log
from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import Address
from zeroband_ext._session import network
from zeroband_ext._session.gate import Gate
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._session.reporter import Metrics, Reporter

# Python sees Ctrl-C between calls into the core.
SIGNAL_PERIOD_SECONDS = 0.05
INDEX_CLAIM_SECONDS = 2
# More would outrun the one thread that encrypts and sends.
MAX_WORKERS = 4
# How much later than another rank, at most, rank 0 is expected to load its checkpoint.
LOAD_LAG_SECONDS = 60
# As kTimeToExit in csrc/membership/rank_barrier.cpp.
SECONDS_TO_EXIT = 60
# A rank that dies of SIGTERM may be gone this long before another has heard the signal.
SIGTERM_SKEW_SECONDS = 0.5
# `zeroband run` names a file here, in which an island says how far it has come.
PROGRESS_FILE_VARIABLE = "_ZEROBAND_PROGRESS_FILE"

Json = dict[str, Any]


class RunError(RuntimeError):
    """The island cannot go on in the run."""

    cause = "other"


class TerminatedError(Exception):
    """SIGTERM has ended a wait. The trainer gives control back to the script, which may save."""


def listed(settings: Settings) -> list[Json]:
    """Those that must be equal throughout a run."""
    return [{"name": name, "value": value} for name, value in settings.shared().items()]


def _workers(ranks_here: int) -> int:
    """Threads for a round's arithmetic, on cores that the training and data threads leave free."""
    return min(max(len(os.sched_getaffinity(0)) // ranks_here - 2, 0), MAX_WORKERS)


def _holds_state(island: Json) -> bool:
    return island["role"] == "active" and not island["behind"]


def _lacking_state(others: list[Json]) -> list[Json]:
    """At the end every holder leaves, so even an island that is only starting counts."""
    return [each for each in others if not _holds_state(each) and not each["blocked"]["text"]]


def _fetching_from_last_holder(others: list[Json]) -> list[Json]:
    if any(map(_holds_state, others)):
        return []
    return [each for each in _lacking_state(others) if each["role"] != "idle"]


class Session:
    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        seed_socket: socket.socket | None = None,
        error: type[Exception] = RunError,
    ) -> None:
        """Returns once a coordinator has admitted the island. `error` is the type it raises."""
        self.settings = settings
        self.ranks = ranks
        self.error = error
        self.seconds_waiting = 0.0
        self.closed = False
        self.makes_calls = False  # The script has asked for the global group.
        self.questions = self.lands_at = 0  # See _training/landing.py.
        self.metrics = Metrics()
        self.gate = Gate()
        self.waits_for_link = False  # The training thread does.
        self.standing_still_for = 0  # The id of a `zeroband stop`.
        self.stopped = False
        self._adoptions = 0  # Of the run's state by the core, which the script has been given.
        self._sigterms, self._sigterm_at = 0, -math.inf
        self._process = os.getpid()
        self._seen: set[str] = set()
        self._view: Json = {}
        self._views = 0
        self._view_lock = threading.RLock()  # The reporter's thread reads the view too.
        self._faults: set[str] = set()
        self._marked: set[str] = set()
        config, sockets = self._open(seed_socket)
        self.id: int = config["profile"]["id"]
        self.name: str = config["profile"]["name"]
        self.address: str = config["profile"]["addresses"][0]
        self.index = 0
        descriptors = [each.detach() for each in sockets]
        access = network.access(settings, descriptors)
        self.core = _core.Session(json.dumps(config), access)
        self._reporter = Reporter(self.status, self.core, self.metrics)
        try:
            self.wait_for_view(started=False)
        except BaseException:
            self.close()
            raise
        self.mark("joined")

    def _open(self, seed_socket: socket.socket | None) -> tuple[Json, list[socket.socket]]:
        settings, ranks = self.settings, self.ranks
        network.check_seeds(settings)
        machines = ranks.agree("init_process_group", network.machine)
        spread = len(set(machines)) > 1
        self.ranks_here: int = machines.count(machines[ranks.rank])
        if spread and not settings.beyond_loopback:
            raise ValueError(
                "this island has several nodes, and without a token only loopback is used: set "
                "ZEROBAND_TOKEN or ZEROBAND_TOKEN_FILE, or ZEROBAND_INSECURE=1 on a trusted network"
            )
        opened: list[network.Listeners] = []

        def open_listeners() -> tuple[str, str]:
            position = machines[: ranks.rank].count(machines[ranks.rank])
            listeners = network.Listeners(settings, position, ranks.rank == 0, spread)
            opened.append(listeners)
            master = os.environ.get("MASTER_ADDR", settings.coordinator[0].host)
            inner = network.own_host_towards(master) if spread else listeners.loopback()
            return listeners.advertised(), str(
                Address(inner or socket.gethostname(), listeners.port)
            )

        def identify(addresses: list[Any]) -> tuple[int, str, list[Any]]:
            name = settings.island or f"{socket.gethostname()[:32]}-{secrets.token_hex(3)}"
            return secrets.randbits(63) + 1, name, addresses

        try:
            identity, name, addresses = ranks.agree("init_process_group", open_listeners, identify)
        except BaseException:
            for listeners in opened:
                listeners.close()
            raise
        numbered = re.fullmatch(r"island([0-9]{1,4})", name)
        part = settings.data_shard.number if settings.data_shard else -1
        config = {
            "run": settings.run,
            "profile": {
                "id": identity,
                "name": name,
                "addresses": [outer for outer, _ in addresses],
                "settings": listed(settings),
                "min_islands": settings.min_islands or 2,
                "heartbeat_timeout_ms": round(settings.heartbeat_timeout * 1000),
                "round_timeout_ms": round(settings.round_timeout * 1000),
            },
            "index_wish": int(numbered[1]) if numbered else part,
            "rank": ranks.rank,
            "siblings": [inner for _, inner in addresses],
            "seeds": [str(seed) for seed in settings.coordinator],
            "holds_seed": opened[0].holds_seed or seed_socket is not None,
            "workers": _workers(self.ranks_here),
        }
        return config, [*opened[0].sockets, *([seed_socket] if seed_socket else [])]

    @property
    def in_this_process(self) -> bool:
        """False in a forked child, such as a DataLoader worker."""
        return os.getpid() == self._process

    def status(self) -> Json:
        """The view, which lists every rank of the run, is read only when it has changed."""
        if self.in_this_process:  # A child must not take a lock that a lost thread may hold.
            self._status: Json = json.loads(self.core.status())
            with self._view_lock:
                if self._status["views"] > self._views:
                    self._read_view()
                if self._status["sigterms"] > self._sigterms:
                    self._sigterms, self._sigterm_at = self._status["sigterms"], time.monotonic()
        return self._status

    def _read_view(self) -> None:
        self._views, self._view = self._status["views"], json.loads(self.core.view())
        for island in self._view["islands"]:
            self._seen.add(island["name"])
            if island["id"] == self.id:
                self.index = island["index"]

    @property
    def terminating(self) -> bool:
        """The process has lately been sent SIGTERM, so it must not wait for anything."""
        self.status()
        return time.monotonic() - self._sigterm_at < SECONDS_TO_EXIT

    def _hears_sigterm_soon(self) -> bool:
        deadline = time.monotonic() + SIGTERM_SKEW_SECONDS
        while not self.terminating:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def view(self) -> Json:
        self.status()
        return self._view

    def islands(self) -> list[Json]:
        return list(self.view()["islands"])

    def has_met(self, name: str) -> bool:
        self.status()
        return name in self._seen

    def claim_index(self, index: int) -> None:
        """Asks for a checkpoint's index back. A live island that has it keeps it."""
        self.core.claim_index(index)
        news = f"claimed index {index}"
        if self.ranks.rank == 0:
            self.ranks.announce(news)

        def wait(seconds: float, until: Callable[[], bool]) -> None:
            deadline = time.monotonic() + seconds
            while not self.terminating and self.index != index:
                if until() or time.monotonic() > deadline:
                    return
                time.sleep(0.005)

        # Only rank 0's claim counts, and a rank that went on before it would draw other data.
        wait(LOAD_LAG_SECONDS, lambda: self.ranks.rank == 0 or self.ranks.announced(news))
        wait(INDEX_CLAIM_SECONDS, lambda: False)

    def failure(self, text: str, cause: str = "other") -> BaseException:
        """`cause` is a `Cause` of csrc/protocol/events.h."""
        if cause == "stopped":
            if not self.stopped:
                self._reporter.log_events()
                log.info("ending the script, because %s", printable(text))
            self.stopped = True
            return SystemExit(0)
        error = self.error(f"zeroband: {printable(text)}")
        if isinstance(error, RunError):
            error.cause = cause
        return error

    def loss_of_a_rank(self) -> BaseException:
        """For a wait on this host that has failed."""
        if self._hears_sigterm_soon():
            return TerminatedError()
        reason = self.status()["failure"]
        if reason["text"] and not self.closed:
            return self.failure(**reason)
        return self.failure(
            "this island has left the run: a rank has exited, or has kept the others on its host "
            "waiting for ZEROBAND_ROUND_TIMEOUT"
        )

    def wait_for_view(self, started: bool) -> None:
        _core.watch_sigterm()
        with self._reporter.waiting():
            while not self.core.wait_for_view(started, SIGNAL_PERIOD_SECONDS):
                if self.terminating:
                    if started:
                        break
                    raise self.failure("SIGTERM came before the island had found its run")
        if (reason := self.status()["failure"])["text"]:
            raise self.failure(**reason)

    def wait(self, work: _core.Work, snapshot: Callable[[], _core.Buffer] | None = None) -> Json:
        """Returns the operation's outcome."""
        began = time.monotonic()
        _core.watch_sigterm()
        self.waits_for_link = True
        try:
            while (state := work.wait(SIGNAL_PERIOD_SECONDS)) != _core.WorkStatus.done:
                if state == _core.WorkStatus.needs_snapshot and snapshot is not None:
                    self.core.provide_snapshot(work, snapshot())
        finally:
            self.waits_for_link = False
        self.seconds_waiting += time.monotonic() - began
        self._reporter.log_events()  # Ahead of the line about the round that they led to.
        outcome: Json = json.loads(work.outcome())
        if (error := outcome["error"])["text"] and outcome["model"] is None:
            # Ranks with no handler die of the signal. One that has a handler must still save.
            lost_rank = error["cause"] == "other" and self.ranks.size > 1 and not self.closed
            if error["cause"] == "terminated" or (lost_rank and self._hears_sigterm_soon()):
                raise TerminatedError
            hint = ". If the run has ended meanwhile, take the model from an island that finished"
            too_few = error["cause"] == "too_few_islands"
            raise self.failure(error["text"] + (hint if too_few else ""), error["cause"])
        return outcome

    def submit(
        self,
        operation: _core.Operation,
        note: str = "",
        arrays: Any = (),
        digest: int = 0,
        held: bool = False,
    ) -> _core.Work:
        return self.core.submit(operation, note, arrays, digest, held)

    def sum(self, purpose: str, values: _core.Buffer) -> list[Json]:
        """Sums float64 values in place, over the islands that make this call, which it returns."""
        return list(self.wait(self.begin_sum(purpose, values))["contributors"])

    def begin_sum(self, purpose: str, values: _core.Buffer, excuses: bool = False) -> _core.Work:
        """`excuses`: a tuned run may go on without an island that is late for it."""
        self.core.prepare_for_calls()
        return self.core.sum_doubles(purpose, values, excuses)

    def on_poll(self, task: Callable[[], None]) -> None:
        """Has the reporter's thread run it a few times a second."""
        self._reporter.on_poll = task

    def note_adoption(self) -> None:
        self._adoptions = self.status()["adoptions"]

    def is_behind(self) -> bool:
        """The run has another state than the script, though the core may have fetched it."""
        own = (each for each in self.islands() if each["id"] == self.id)
        return not all(map(_holds_state, own)) or self.status()["adoptions"] != self._adoptions

    def latest_order(self, kind: str) -> Json | None:
        return next((each for each in self.view()["orders"] if each["kind"] == kind), None)

    def fault(self, text: str) -> None:
        """Reports what an audit has found, as ZEROBAND_CHECK says."""
        if self.settings.check == "error":
            self.close()
            raise self.failure(f"{text}. ZEROBAND_CHECK=warn goes on in spite of it")
        if text not in self._faults:
            self._faults.add(text)
            rank_log.warning("%s", text)

    def mark(self, stage: str) -> None:
        path = os.environ.get(PROGRESS_FILE_VARIABLE)
        if path and self.ranks.rank == 0 and stage not in self._marked:
            self._marked.add(stage)
            with open(path, "a") as file:
                print(stage, file=file)

    def _stay_while(
        self, needing: Callable[[list[Json]], list[Json]], seconds: float, what: str
    ) -> None:
        began, told = time.monotonic(), False
        while not self.terminating:  # That reads the status and the view afresh.
            status = self._status
            if status["failure"]["text"] or status["busy"] or not status["views"]:
                return
            others = [each for each in self._view["islands"] if each["id"] != self.id]
            if not (names := printable(", ".join(each["name"] for each in needing(others)))):
                return
            if time.monotonic() - began > seconds:
                log.info("leaving before %s has fetched %s", names, what)
                return
            if time.monotonic() - began > 1 and not told:
                log.info("staying until %s has fetched %s", names, what)
                told = True
            time.sleep(0.01)

    def hand_over(self, final: bool) -> None:
        """Stays while others need a state that they could get from no other island."""
        if not self.closed and self.in_this_process:
            needing = _lacking_state if final else _fetching_from_last_holder
            what = "the final model" if final else "the run's state"
            self._stay_while(needing, self.settings.round_timeout, what)
            if final:
                self._stay_for_stop()

    def _stay_for_stop(self) -> None:
        """A `zeroband stop` that the run's own end has overtaken still wants the model."""
        while (order := self.latest_order("stop")) and order["standing"] == "in_force":
            if self.terminating or self._status["failure"]["text"]:
                return
            time.sleep(SIGNAL_PERIOD_SECONDS)

    def wait_for_late_islands(self) -> None:
        """Before a state is given up that an island which rounds have gone on without needs."""
        self._stay_while(
            lambda others: [each for each in _lacking_state(others) if each["role"] != "idle"],
            self.settings.round_timeout,
            "the state of the last model",
        )

    def close(self) -> None:
        if self.closed or not self.in_this_process:
            return
        self.closed = True
        try:
            # A very short script could end while the others still fetch from it.
            self._stay_while(
                lambda others: [each for each in others if each["founder"] and each["behind"]],
                self.settings.heartbeat_timeout,
                "the first weights",
            )
        finally:
            self._reporter.stop()
            self.core.close()
