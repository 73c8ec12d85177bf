"""Judges what ranks say, as they say it. Digests and losses are the script's own."""

import re
from collections import Counter, defaultdict

from benchmarks.chaos.sites import ISLANDS, Job, News
from benchmarks.chaos.training import FIRST_ROUNDS

TRAINED_LOSS = 0.2  # A fresh model has over 1.
REMEMBERED_COMMITS = 256
# Nothing that is done here should need these remedies.
ALARMS = re.compile(r"discarding the checkpoint|repairing its state|non-finite")


class ViolationError(Exception):
    """The product has broken a promise."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ViolationError(otherwise)


class Checks:
    def __init__(self) -> None:
        self.history = 0  # The first, which is the trained one.
        self.worst_loss = 0.0
        self.damaged_digests: set[str] = set()
        self.refounded_at = 0.0  # When another history was last seen,
        self.waiting_at = 0.0  # and when the run last said that it lacks its state.
        self._bits: dict[tuple[int, str], str] = {}
        self._turns: Counter[tuple[str, int]] = Counter()
        self._ids: dict[tuple[str, int], int] = {}
        self._committers: dict[int, set[str]] = defaultdict(set)

    def rounds(self) -> tuple[int, int]:
        """All of them; and those of only islands that dial out, which needed a relay."""
        dialling = {site.name for site in ISLANDS if not site.accepts}
        return len(self._committers), [*self._committers.values()].count(dialling)

    def take(self, job: Job, news: News) -> None:
        if news["kind"] == "warning":
            require(not ALARMS.search(news["text"]), f"{job.label} warned: {news['text']}")
            job.reported_damage |= "damaged" in news["text"]
            if "not starting afresh" in news["text"]:
                self.waiting_at = news["at"]
        elif news["kind"] == "raised":
            job.error = job.error or news["text"]
        elif news["kind"] == "heard":
            job.heard_of_round = max(job.heard_of_round, news["round"])
        else:
            self._check_bits(job, news)
            self._check_work(job, news)
            job.states[news["rank"]] = news
            if news["kind"] == "committed" and news["rank"] == 0:
                job.commits = [*job.commits[-REMEMBERED_COMMITS:], news]
                self._committers[news["id"]].add(job.site.name)

    def _check_bits(self, job: Job, state: News) -> None:
        who = f"rank {state['rank']} of {job.label}, at round {state['round']},"
        require(state.get("outer") not in self.damaged_digests, f"{who} holds a damaged state")
        for part in state.keys() & {"outer", "weights"}:
            first = self._bits.setdefault((state["id"], part), state[part])
            require(first == state[part], f"{who} has diverged in its {part} bits")
        if state["kind"] == "committed":
            self._turns[job.label, state["rank"]] += 1
            first_id = self._ids.setdefault(
                (job.label, self._turns[job.label, state["rank"]]), state["id"]
            )
            require(first_id == state["id"], f"{who} has another state than its island")

    def _check_work(self, job: Job, state: News) -> None:
        """No copy ever gives way to less. So once all agree, the run has the best one's work."""
        self.history = self.history or state["history"]
        trained = state["history"] == self.history
        start, before = job.checkpoint, job.states.get(state["rank"])
        if before:
            floor = before["work"]
            require(trained or before["history"] != self.history, f"{job.label} lost the history")
        elif start and start.damaged_digest:
            floor = 0
            require(state["rank"] or job.reported_damage, f"{job.label} did not report its damage")
        else:
            floor = start.work if start else 0
        require(state["work"] >= floor, f"{job.label} went from work {floor} to {state['work']}")
        if not trained:
            self.refounded_at = state["at"]
            knew = start is not None or job.heard_of_round >= FIRST_ROUNDS
            require(
                state["round"] or not knew, f"{job.label} knew of trained work, yet began again"
            )
        elif state["round"] >= FIRST_ROUNDS and "loss" in state:
            self.worst_loss = max(self.worst_loss, state["loss"])
            require(state["loss"] < TRAINED_LOSS, f"{job.label} has a loss of {state['loss']:.3g}")
