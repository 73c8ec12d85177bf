"""Turns a script's calls of `optimizer.step()` into the steps of a trainer, in any mode."""

import abc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._model.local_parameters import local_of
from zeroband_ext._session.process_state import ProcessState
from zeroband_ext._stacks.totals import Progress
from zeroband_ext._training.changes import base_of
from zeroband_ext._training.trainer import Trainer
from zeroband_ext.dropin import calls, first_model, next_model, optimizer_state, optimizers, turns
from zeroband_ext.dropin.iterations import Iterations
from zeroband_ext.dropin.turns import Turn

# How long a rank whose gradients are all zeros waits to hear whether the others' are too.
ZERO_GRADIENT_SECONDS = 5
MAX_SHORT_MODELS = 3

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
T = TypeVar("T", bound=Trainer)


class Hook(abc.ABC, Generic[T]):
    def __init__(self, process: ProcessState) -> None:
        self.process = process
        self.trainer: T | None = None
        self.turn_count = 0
        self.backward_passes = 0
        self.stepping: int | None = None  # The id of the outermost optimizer that is in its step.
        self.turn: Turn | None = None  # The one in progress, if it counts.
        # Under DDP's join(), steps that some ranks have sat out. None while all ranks step.
        self.uneven_steps: int | None = None
        self._progress: Progress | None = None
        self._turns = turns.Turns()
        self._iterations = Iterations({})
        self._next_model = next_model.NextModelDetector()
        self._suspended: list[T] = []
        self._outsiders: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._extra: weakref.ref[Optimizer] | None = None  # While it is in its step.
        self._passes_at_turn = 0
        self._empty_calls = -1, 0  # At which step, and how many.
        self._short_models = 0
        self._undo: list[Callable[[], None]] = []

    @abc.abstractmethod
    def start_now(self) -> bool:
        """For `sync()`. True if it has joined the run."""

    @abc.abstractmethod
    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None: ...

    @abc.abstractmethod
    def after(self, optimizer: Optimizer) -> None: ...

    @abc.abstractmethod
    def _new_trainer(self) -> T: ...

    @abc.abstractmethod
    def _join(self, trainer: T, optimizer: Optimizer | None) -> None:
        """With a trainer that has been prepared."""

    def follow(self, progress: Progress | None) -> None:
        self._progress = progress
        if self.trainer is not None:
            self.trainer.ending.follow(progress)

    def see_nested(self, optimizer: Optimizer) -> None:
        """An optimizer that steps within another's step has no turn of its own."""
        if optimizer not in self._outsiders:
            self._outsiders.add(optimizer)
            self._iterations.drop(self._turns.key_of(optimizer))

    def undo(self) -> None:
        """Also before a step, in case the last one raised."""
        while self._undo:
            self._undo.pop()()

    def _is_real(self, optimizer: Optimizer, has_closure: bool) -> bool:
        """False for a call that only makes the optimizer's state, as before a checkpoint's load."""
        trainer, ranks = self.trainer, self.process.session.ranks
        zero_rates = calls.has_zero_rates(optimizer)
        if has_closure or (trainer and not zero_rates and self._turns.knows(optimizer)):
            return True
        tensors = list(optimizers.parameters_of(optimizer))
        if calls.has_gradient(tensors) or any(each.is_complex() for each in tensors):
            return True
        if trainer is not None and (zero_rates or not any(local_of(t).numel() for t in tensors)):
            return not zero_rates
        # This rank may only have been dealt the zeros of a real step.
        step = trainer.steps_in_all if trainer else -1
        self._empty_calls = step, 1 + self._empty_calls[1] * (self._empty_calls[0] == step)
        news = "" if trainer else "first step"
        all_empty = ranks.all_come(f"empty/{self._empty_calls}", ZERO_GRADIENT_SECONDS, news)
        return not all_empty and (trainer is not None or ranks.announced(news))

    def _start(self, optimizer: Optimizer | None, steps: int = 0, stepped: bool = False) -> T:
        """Begins with a model: the script's first, or its next, which has taken `steps` already."""
        previous, session = self.trainer, self.process.session
        session.ranks.announce("first step")
        if previous is not None:
            self._leave(previous)
        earlier = {each for old in self._suspended for each in old.local_parameters}
        candidates = [
            each
            for each in optimizers.live()
            if each is optimizer
            or (
                each not in self._outsiders
                and earlier.isdisjoint(optimizers.all_parameters_of(each))
                and not (previous and each in previous.changes.extras and not steps)
            )
        ]
        loaded = optimizer_state.loaded()
        structure, local_parameters = first_model.choose(
            session.ranks, candidates, optimizer, loaded
        )
        trainer = self._new_trainer()
        if previous is not None:
            trainer.succeed(previous, steps)
        trainer.ending.follow(self._progress)
        trainer.prepare(structure, local_parameters, loaded, check_weights=not (steps or stepped))
        if previous is not None:
            trainer.continue_state_version(previous, steps)
        self.process.trainer = trainer  # First: a signal handler's save needs one or the other.
        optimizer_state.forget_loaded()
        self._switch_to(trainer, optimizer)
        return trainer

    def _leave(self, trainer: T) -> None:
        """A model that still has its optimizer may go on later, so its state is kept."""
        trainer.leave_step()
        trainer.land()
        if trainer.settings.tuned:
            trainer.session.wait_for_late_islands()
        self._suspended = [old for old in self._suspended if next_model.is_optimized(old)]
        if next_model.is_optimized(trainer):
            self._suspended.append(trainer)
            return
        self._short_models = self._short_models + 1 if trainer.rounds == 0 else 0
        if self._short_models >= MAX_SHORT_MODELS and trainer.structure.abandoned:
            self.process.session.fault(
                f"the optimizer of {next(iter(trainer.local_parameters.values())).name} "
                "is replaced, with "
                "its model, before any round, again and again. Keep one model and load weights "
                "into it, or lower ZEROBAND_SYNC_EVERY; if those are copies of a model that the "
                "script updates by hand, give that model to zeroband_ext.DiLoCo"
            )
        # Masters that no optimizer steps any more may be stale, and must not be written back.
        if not (trainer.structure.abandoned or trainer.structure.masters.spans):
            trainer.sync()
        trainer.review_saves()

    def _switch_to(self, trainer: T, optimizer: Optimizer | None) -> None:
        self.trainer = self.process.trainer = trainer
        self._turns.forget()
        self._next_model.reset()
        self._join(trainer, optimizer)
        known = trainer.structure.trainable
        awaited = {
            self._turns.key_of(each): {
                id(p) for p in optimizers.all_parameters_of(each) if p in known
            }
            for each in optimizers.live()
            if each not in self._outsiders or each is optimizer
        }
        if optimizer is not None:  # DeepSpeed shows a partition only during its turn.
            shown = {each for ids in awaited.values() for each in ids}
            masters = {id(each) for each in trainer.structure.masters.spans if each in known}
            awaited[self._turns.key_of(optimizer)] |= masters - shown
        self._iterations = Iterations(awaited)

    def _resume(self, trainer: T, previous: T, optimizer: Optimizer) -> None:
        self._suspended.remove(trainer)
        self._leave(previous)
        trainer.succeed(previous, trainer.schedule.steps)
        trainer.rebuild(trainer.structure, list(trainer.local_parameters.values()), {}, ())
        trainer.continue_state_version(previous, 0)
        trainer.ending.follow(self._progress)
        self._switch_to(trainer, optimizer)

    def _turn_of(
        self, optimizer: Optimizer, has_closure: bool, stepped: bool = False
    ) -> Turn | None:
        """Before a call. None unless it trains the model; it may begin the model, or the next."""
        if not (stepped or self._is_real(optimizer, has_closure)):
            return None
        trainer = self.trainer
        if trainer is None:
            optimizers.note(optimizer)
            if optimizer in self._outsiders or first_model.is_beside_the_model(optimizer):
                self._outsiders.add(optimizer)
                return None
            trainer = self._start(optimizer, stepped=stepped)
        is_new = not self._turns.knows(optimizer)
        turn = self._turns.of(optimizer)
        if turn.version != trainer.structure_serial:
            turns.sort(turn, trainer)
        if not turn.ids:
            turn.is_new = False
            return (
                self._turn_of(optimizer, True) if self._moves_on(optimizer, turn, trainer) else None
            )
        self.turn_count += 1
        self._next_model.reset()
        if turn.is_new:
            optimizers.note(optimizer)
            self._iterations.meet(turn.key, turn.ids, self._turns.live_keys(), is_new)
            self._meet(trainer, optimizer, is_new)
            turn.is_new = False
        return turn

    def _meet(self, trainer: T, optimizer: Optimizer, is_new: bool) -> None:
        """At the first turn of each kind."""

    def _moves_on(self, optimizer: Optimizer, turn: Turn, trainer: T) -> bool:
        """For an optimizer with nothing of the model. True if it has brought another model."""
        if not turn.tensors:
            return False
        for old in self._suspended:
            if any(each in old.structure.local_parameters for each in turn.tensors):
                self._resume(old, trainer, optimizer)
                return True
        if self._next_model.before(optimizer, turn.tensors, trainer):
            self._start(optimizer)
            return True
        trainer.changes.visit(optimizer, turn.tensors, trainer.schedule.steps)
        trainer.inspection.outside_modules.excuse(turn.tensors)
        self._extra = weakref.ref(optimizer)
        self.turn_count += self._next_model.unshared_steps > 0
        return False

    def _after_extra(self, optimizer: Optimizer) -> None:
        extra, self._extra = self._extra, None
        if self.trainer is not None and extra is not None and extra() is optimizer:
            self.trainer.changes.extras[optimizer].after_step()
            if steps := self._next_model.after(optimizer, self.trainer):
                self._start(optimizer, steps)
            elif self._iterations.drop(self._turns.key_of(optimizer)):
                self._iterations.close()
                self._end_iteration(self.trainer)

    def _note_thawed(self, turn: Turn, trainer: T) -> None:
        """Keeps the values of a tensor from before its first step."""
        thawed = [each for each in turn.unshared if each.grad is not None]
        self._keep_bases(thawed, turn, trainer)

    @staticmethod
    def _keep_bases(tensors: Sequence[Tensor], turn: Turn, trainer: T) -> None:
        if tensors:
            bases, known = trainer.changes.bases, trainer.structure.local_parameters
            bases.update({t: base_of(known[t].own()) for t in tensors if t not in bases})
            turn.unshared = [each for each in turn.unshared if each not in bases]

    def _ends_iteration(self, turn: Turn) -> bool:
        same_gradients = 0 < self.backward_passes == self._passes_at_turn
        self._passes_at_turn = self.backward_passes
        return self._iterations.ends_after(turn.key, turn.ids, same_gradients)

    @abc.abstractmethod
    def _end_iteration(self, trainer: T) -> None: ...

    def review(self) -> None:
        """At exit."""
        self._next_model.review()
        for trainer in self._suspended:
            trainer.review_saves()
