"""What has changed in the model since the islands last agreed on what they share."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import has_memory, is_wrapper, local_of

# A script that makes an optimizer at every step must not pay for a copy of its tensors each time.
EXTRA_COPIES_PER_ROUND = 4

# A tensor's values from before it began to train, which are the same on every island.
Bases = dict[Tensor, Tensor | None]


def base_of(local: Tensor) -> Tensor | None:
    readable = has_memory(local) and not is_wrapper(local)
    return local.to("cpu", copy=True) if readable else None


@dataclass
class ExtraOptimizer:
    """An optimizer of tensors outside the model. They join it if they last, on every island."""

    bases: Bases
    first_step: int
    last_step: int
    proposed: bool = False
    # It is used as scratch: reset between its steps, or solved for anew in each iteration.
    scratch: bool = False
    latest: Tensor | None = None  # Some of its values after its last step.

    @property
    def is_bare(self) -> bool:
        return not all(isinstance(each, nn.Parameter) for each in self.bases)

    def _few_values(self) -> Tensor | None:
        undecided = not (self.proposed or self.scratch)
        return samples.on_device(local_of(next(iter(self.bases)))) if undecided else None

    def before_step(self, step: int) -> None:
        before, now = self.latest, self._few_values()
        reset = before is not None and now is not None and not now.equal(before)
        self.scratch |= reset or (self.is_bare and step == self.last_step)
        self.last_step = step

    def after_step(self) -> None:
        self.latest = self._few_values()

    def has_lasted(self, since: int) -> bool:
        """A bare tensor, such as a perturbation, may well serve a few steps and go."""
        if not self.is_bare:
            return self.last_step > self.first_step
        return self.first_step <= since and self.last_step > self.first_step + 1


@dataclass
class Load:
    """The script has replaced the weights as a whole."""

    bases: Bases
    step: int
    early: bool  # Before this island's first round.
    back_to_start: bool  # With the weights that this process began with.


class Changes:
    def __init__(self) -> None:
        self.bases: Bases = {}
        self.extras: weakref.WeakKeyDictionary[Optimizer, ExtraOptimizer] = (
            weakref.WeakKeyDictionary()
        )
        self.local: set[str] = set()  # Proposed once, and not every island has them.
        self.load: Load | None = None
        self.extra_copies = 0

    def visit(self, optimizer: Optimizer, tensors: Sequence[Tensor], step: int) -> None:
        """Before each step of an optimizer that has nothing of the model."""
        extra = self.extras.get(optimizer)
        if extra is not None and tensors[0] in extra.bases:
            extra.before_step(step)
            return
        self.extra_copies += 1
        copies = self.extra_copies <= EXTRA_COPIES_PER_ROUND
        bases = {each: base_of(local_of(each)) if copies else None for each in tensors}
        self.extras[optimizer] = ExtraOptimizer(bases, step, step)

    def all_bases(self) -> Bases:
        extras = {t: base for extra in self.extras.values() for t, base in extra.bases.items()}
        return {**extras, **self.bases}
