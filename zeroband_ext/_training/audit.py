"""Checks from samples of the tensors themselves that rounds do what they are believed to do.

It runs at a round and on the step after. It asks whether a round's write is still there, and
whether replicas and islands agree. `coverage` asks whether rounds leave anything out.

Samples from a device are judged at the next round, when they have long arrived, so that no step
waits for them.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zeroband_ext._config.log import log, printable
from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import EncodedLocalParameter, LocalParameter
from zeroband_ext._model.masters import MasterLocalParameter
from zeroband_ext._model.samples import Sample
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training.coverage import stored
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.notes import said_by
from zeroband_ext._training.undoing import StepProbe, Undoing

DIGITS = 4  # Of each tensor's digest.
UNDONE = (
    "a round's change to {name} was undone a step later, so the islands do not learn from each "
    "other. The optimizer or the script overwrites it from a copy of the weights that zeroband "
    "cannot find. Keep that copy as a tensor in `optimizer.state[parameter]`, or give the copies "
    "to `zeroband_ext.DiLoCo`"
)
AFTER_SCRIPT = "script-"  # Marks digests taken after the script has had its turn at the weights.
EDITED = (
    "the script changes %s outside optimizer.step(), and the change differs between %s. It counts "
    "as progress at the next round. If one follows the last step, call zeroband_ext.sync() before "
    "the last save"
)
APART = (
    "{name} differs between {who} just after a round, so they do not train one model. If the "
    "optimizer steps copies of the weights, it must copy all of them back to the model after "
    "its last step of an iteration; if it does not, a rank's memory is corrupt: restart this island"
)


def _digests(rows: Tensor) -> str:
    sums = rows.view(torch.int32).long().mul(torch.arange(1, 2 * samples.VALUES, 2, device="cpu"))
    return "".join(f"{total % 65521:0{DIGITS}x}" for total in sums.sum(1).tolist())


class Audit:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._digests: dict[str, str] = {}
        self._names: dict[str, list[str]] = {}
        self._sent = self._digests, self._names
        self._warned_of_edits = False
        self._due: deque[Callable[[], None]] = deque()
        self._arrived = 0  # So many of them were queued ahead of the latest round's own copy.
        self._vouches = False  # Some of what is due makes digests.

    def watch(self, local_parameters: Sequence[LocalParameter]) -> None:
        self._catch_up()
        self._local_parameters = [each for each in local_parameters if each.shards]
        counts = torch.tensor(
            [stored(each).numel() for each in self._local_parameters], device="cpu"
        )
        self._undoing = Undoing(torch.arange(samples.VALUES, device="cpu") < counts[:, None])
        self._awaits = ""
        self._acquitted = False  # The optimizers have been seen to start from the weights.
        self._suspect: tuple[LocalParameter, float] | None = None
        self._probe: StepProbe | None = None
        self._before_step: Sample | None = None
        self._written: Sample | None = None

    def _sample(self) -> Sample:
        return Sample(map(stored, self._local_parameters))

    def _when_read(self, sample: Sample, judge: Callable[[], None]) -> None:
        self._due.append(judge)
        if sample.copies.on_host:
            self._catch_up()

    def _catch_up(self, only_arrived: bool = False) -> None:
        count, self._arrived = self._arrived if only_arrived else len(self._due), 0
        for _ in range(count):
            self._due.popleft()()

    def before_write(self, overlapped: bool) -> None:
        self._catch_up(only_arrived=overlapped)
        self._before = self._sample()

    def after_write(
        self, state: int, equal: Sequence[Slot], modules: Sequence[LocalParameter]
    ) -> None:
        """Every island now has the same values in `equal`, and will in the `modules`' tensors."""
        unfinished = self._awaits == "next step"
        before, before_step = self._before, self._before_step
        self._written = written = self._sample()
        self._awaits, self._before_step = "step", None
        self._state, self._modules, self._vouches = state, modules, bool(equal)
        rows = {local_parameter: row for row, local_parameter in enumerate(self._local_parameters)}
        whole = [
            slot
            for slot in equal
            if slot.local_parameter.whole
            and not isinstance(slot.local_parameter, MasterLocalParameter | EncodedLocalParameter)
        ]
        self._digests, self._names = {}, {}
        self._whole = whole, [rows[slot.local_parameter] for slot in whole]

        def begin() -> None:
            if unfinished:
                self._undoing.end()
            step = None if before_step is None else before.rows - before_step.rows
            self._undoing.begin(before.rows, written.rows, step)
            self._vouch_for_whole(written.rows, "")

        self._when_read(written, begin)

    def _vouch_for_whole(self, sample: Tensor, mark: str) -> None:
        slots, rows = self._whole
        self._vouch(
            [s.local_parameter for s in slots], [s.label for s in slots], sample[rows], mark
        )

    def forget_write(self) -> None:
        """The weights have been replaced as a whole."""
        self._awaits, self._before_step, self._written = "", None, self._sample()

    def _vouch(
        self,
        local_parameters: Sequence[LocalParameter],
        labels: list[str],
        rows: Tensor,
        mark: str = "",
    ) -> None:
        """Ranks that arrive at one key must have the same values."""
        if local_parameters:
            dtypes = [each.parameter.dtype for each in local_parameters]
            key = f"{mark}{identify(self._state, labels, dtypes):x}"
            self._digests[key], self._names[key] = (
                _digests(rows),
                [h.name for h in local_parameters],
            )

    def step_begins(self, will_write: bool) -> None:
        """`will_write`: a round will follow this step, by an optimizer that may keep copies."""
        if self._awaits or (will_write and not self._acquitted):
            self._look_before_step(will_write)
        if self._suspect is not None:
            self._probe, self._suspect = StepProbe(*self._suspect), None

    def _look_before_step(self, will_write: bool) -> None:
        now = self._latest = self._sample()
        self._before_step = now if will_write else None
        awaited = self._awaits
        self._awaits = {"step": "end of step", "next step": ""}.get(awaited, awaited)
        if awaited == "step":
            self._vouch_for_modules()

        def judge() -> None:
            if awaited == "step" and not self._warned_of_edits:
                self._vouch_for_whole(now.rows, AFTER_SCRIPT)
            self._judge(self._undoing.after_script(now.rows))
            if awaited == "next step":
                self._undoing.end()

        if awaited in ("step", "next step"):
            self._when_read(now, judge)

    def step_ends(self, trusted: bool) -> None:
        if (probe := self._probe) is not None:
            self._catch_up()
            self._probe, self._suspect, self._acquitted = None, None, True
            self._undoing.acquit()
            if not probe.was_kept():
                self._session.fault(UNDONE.format(name=probe.local_parameter.name))
        if self._awaits != "end of step":
            return
        self._awaits, now, before = "next step", self._sample(), self._latest

        def judge() -> None:
            if (row := self._undoing.after_step(now.rows, trusted or self._acquitted)) is not None:
                step = float((now.rows - before.rows)[row].abs().max())
                self._suspect = self._local_parameters[row], step

        self._when_read(now, judge)

    def _vouch_for_modules(self) -> None:
        """Only now has a stack copied its masters out. Its ranks may hold any part of a tensor."""
        ranks, local_parameters = self._session.ranks, self._modules
        if local_parameters and ranks.rank in (0, ranks.size - 1):
            labels = [f"{each.name} {stored(each).shape} {ranks.rank}" for each in local_parameters]
            sample = Sample(map(stored, local_parameters))
            self._when_read(sample, lambda: self._vouch(local_parameters, labels, sample.rows))

    def _judge(self, row: int | None) -> None:
        if row is not None:
            self._session.fault(UNDONE.format(name=self._local_parameters[row].name))

    def accept_mean(self) -> None:
        self._written = self._sample()

    def rewritten(self) -> list[LocalParameter]:
        """The tensors that are not as the latest round left them, even in a narrower dtype."""
        if (latest := self._written) is None:
            return []
        now, written = self._sample().rows, latest.rows
        same = (now == written) | (now == written.bfloat16()) | (now == written.half())
        changed = ~same.all(1) & now.any(1)  # Memory that has been freed reads as zeros.
        return [self._local_parameters[row] for row in changed.nonzero().flatten().tolist()]

    def note(self) -> Json:
        if self._vouches:
            self._catch_up()
        self._sent, self._arrived = (self._digests, self._names), len(self._due)
        return {"digests": self._digests} if self._digests else {}

    def compare(self, outcome: Json) -> None:
        """Stops an island whose replicas differ, or that has no majority of islands with it."""
        (own, names), self._sent = self._sent, ({}, {})
        for key, digest in own.items():
            seen: dict[int, set[str]] = defaultdict(set)
            for each in outcome["contributors"]:
                for digests in said_by(each, "digests"):
                    if key in digests:
                        seen[each["id"]].add(digests[key])
            who, others = "the ranks of this island", seen[self._session.id] - {digest}
            if not others:
                votes = Counter(min(each) for each in seen.values() if len(each) == 1)
                if 2 * votes[digest] > votes.total() or not votes[digest]:
                    continue
                others = set(votes) - {digest}
                apart = (c["name"] for c in outcome["contributors"] if seen[c["id"]] & others)
                who = f"this island and {printable(', '.join(apart))}"
            other = min(others)
            first = next(
                (i for i, (a, b) in enumerate(zip(digest, other, strict=False)) if a != b), 0
            )
            name = names[key][first // DIGITS]
            if not key.startswith(AFTER_SCRIPT):
                self._session.fault(APART.format(name=name, who=who))
            elif not self._warned_of_edits:
                self._warned_of_edits = True
                log.warning(EDITED, name, who)
