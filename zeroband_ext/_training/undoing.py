"""Judges from samples whether a round's write has been undone, as a hidden copy would undo it.

Each tensor is a row, and a last row stands for all of them together. A single step can land near
the weights from before the round by chance. So evidence adds up over rounds, and a row that has
once been seen to keep a write needs more of it.
"""

import torch
from torch import Tensor

from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import LocalParameter

FEWEST_VALUES = 8
# Points to be reached, by a tensor and by all together, before and after a write has been kept.
LIMITS = torch.tensor([[4, 8], [2, 4]], device="cpu")


class Undoing:
    def __init__(self, distinct: Tensor) -> None:
        """`distinct` marks the samples that do not repeat another of their row."""
        self._distinct = distinct
        self._points = torch.zeros(len(distinct) + 1, dtype=torch.int64, device="cpu")
        self._kept = torch.zeros_like(self._points)

    def begin(self, before: Tensor, written: Tensor, step: Tensor | None) -> None:
        """The weights on each side of the write, and the step before it if that is known."""
        self._before, self._written, self._latest, self._step = before, written, written, step
        self._round_points = torch.zeros_like(self._points)
        self._doubt = torch.zeros_like(self._points, dtype=torch.bool)

    def _norms(self, now: Tensor, *differences: Tensor) -> list[Tensor]:
        # A clamp or a mask puts values back where they were, and is no hidden copy.
        size = now.abs()
        at_bound = size == size.amax(1, keepdim=True)
        pinned = (size == 0) | (at_bound & ((at_bound & self._distinct).sum(1, keepdim=True) > 1))
        counted = self._distinct & ~pinned & (self._before != self._written)
        rows = torch.stack(
            [counted.double(), *(d.double().square() * counted for d in differences)]
        )
        sums = rows.sum(2)
        count, *squares = torch.cat([sums, sums.sum(1, keepdim=True)], 1)
        self._informative = count >= FEWEST_VALUES
        return [each.sqrt() for each in squares]

    def _add(self, strong: Tensor, weak: Tensor, now: Tensor) -> int | None:
        points = torch.where(strong, 2, weak.long()) * self._informative
        self._round_points = torch.maximum(self._round_points, points)
        together = (torch.arange(len(points), device="cpu") == len(points) - 1).long()
        over = self._points + self._round_points >= LIMITS[together, self._kept]
        distance = (self._latest - now).norm(dim=1) - (self._before - now).norm(dim=1)
        self._latest = now
        if not (over & (points > 0)).any():
            return None
        return int(over.long().argmax()) if over[:-1].any() else int(distance.argmax())

    def after_script(self, now: Tensor) -> int | None:
        """After code outside any optimizer's step. Returns the row at fault, if one is."""
        if torch.equal(now, self._latest):
            return None
        stepped = self._before + self._latest - self._written
        differences = now - self._before, now - stepped, now - self._latest
        *distances, moved, jump = self._norms(now, *differences, self._written - self._before)
        back = torch.minimum(*distances)
        return self._add(
            (back < jump / 20) & (back < moved), back < jump.minimum(2 * moved) / 4, now
        )

    def after_step(self, now: Tensor, trusted: bool) -> int | None:
        """A trusted optimizer is known to keep no copy."""
        if trusted:
            self._latest = now
            return None
        usual = torch.zeros_like(now) if self._step is None else self._step
        back, moved, step = self._norms(now, now - self._before, now - self._latest, usual)
        self._doubt = back < moved
        # A step that takes a write back is longer than the step before it.
        near = back < moved / 4
        if self._step is None:
            return self._add(torch.zeros_like(near), near, now)
        weak = (back < 0.8 * moved) & (moved > 1.3 * step) & (back < 2 * step)
        return self._add(near & (moved > 2 * step), weak, now)

    def end(self) -> None:
        """A step after the write."""
        written = ((self._before != self._written) & self._distinct).sum(1)
        enough = torch.cat([written, written.sum()[None]]) >= FEWEST_VALUES
        kept = enough & (self._round_points == 0) & ~self._doubt
        self._points = torch.where(kept, 0, self._points + self._round_points)
        self._kept |= kept

    def acquit(self) -> None:
        self._points.zero_()
        self._round_points.zero_()


class StepProbe:
    """Settles a suspicion against an optimizer: does its step start from the weights it is given?

    A few values are moved far, after their gradient was taken, and moved back after the step. That
    costs a rounding error, so it is done only where the script would otherwise be stopped.
    """

    def __init__(self, local_parameter: LocalParameter, step: float) -> None:
        """`step` is the most by which a step has just moved a value."""
        self.local_parameter, local = local_parameter, local_parameter.local()
        self._at = samples.positions_in(local.numel(), local.device).unique()
        self._start = local.take(self._at)
        size = (self._start.abs() / 8).clamp(min=8 * step)
        self._by = torch.where(self._start > 0, -size, size)
        self._move(local, self._by)

    def _move(self, local: Tensor, by: Tensor) -> None:
        self.local_parameter.publish(local.put_(self._at, local.take(self._at) + by))

    def was_kept(self) -> bool:
        local = self.local_parameter.local()
        kept = bool(((local.take(self._at) - self._start) / self._by).median() > 0.25)
        if kept:
            self._move(local, -self._by)
        return kept
