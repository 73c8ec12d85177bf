"""The hook of DiLoCo: a round may follow each iteration."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._model.local_parameters import is_dtensor
from zeroband_ext._session.process_state import ProcessState
from zeroband_ext._torch import private
from zeroband_ext._training.diloco import DiLoCoTrainer
from zeroband_ext.dropin import calls, optimizers
from zeroband_ext.dropin.hook import Hook
from zeroband_ext.dropin.turns import Turn


class DiLoCoHook(Hook[DiLoCoTrainer]):
    def __init__(self, process: ProcessState) -> None:
        super().__init__(process)
        self._stale = False  # This iteration's gradients were taken at weights since replaced.
        self._new_optimizer = False
        self._trusted = True
        self._deferred: tuple[int | None, list[Optimizer]] = None, []

    def _new_trainer(self) -> DiLoCoTrainer:
        session = self.process.session
        return DiLoCoTrainer(session, session.settings, optimizers.all_parameters)

    def start_now(self) -> bool:
        if self.trainer is not None:
            return False
        self._start(None)
        self._stale = False
        return True

    def _join(self, trainer: DiLoCoTrainer, optimizer: Optimizer | None) -> None:
        for each in optimizers.live():
            if each is optimizer or optimizer is None:
                trainer.copies.watch(each, calls.wrappers_of(each))
        self._stale = trainer.join()

    def _meet(self, trainer: DiLoCoTrainer, optimizer: Optimizer, is_new: bool) -> None:
        trainer.copies.watch(optimizer, calls.wrappers_of(optimizer))
        trainer.rewrites.expected |= trainer.copies.wrapped
        self._new_optimizer |= is_new

    def see_nested(self, optimizer: Optimizer) -> None:
        if self.trainer is not None and optimizer not in self._outsiders:
            self.trainer.copies.watch(optimizer, [])
        super().see_nested(optimizer)

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.undo()
        self.turn = None
        if (number := private.backward_pass()) is not None and self._defer(optimizer, number):
            return
        has_closure = calls.closure_in(args, kwargs) is not None
        turn = self.turn = self._turn_of(optimizer, has_closure)
        if turn is not None:
            self._begin_turn(turn, has_closure)
            if self._stale:
                self._drop_gradients(turn, has_closure)

    def _begin_turn(self, turn: Turn, has_closure: bool) -> None:
        trainer, iterations = self.trainer, self._iterations
        assert trainer is not None
        if iterations.ends_before(turn.key, turn.ids):
            self._end_iteration(trainer)
        load = trainer.rewrites.look(trainer.schedule.steps, trainer.rounds, self._new_optimizer)
        self._new_optimizer = False
        if load is not None:
            trainer.changes.load = load
            trainer.audit.forget_write()
            if load.back_to_start:
                trainer.ending.reopen()
        self._trusted &= turn.trusted
        if not iterations.open:
            trainer.audit.step_begins(not self._trusted and trainer.schedule.writes_after_this_step)
        if has_closure:  # The gradients are still to come.
            self._keep_bases([each for each in turn.unshared if each.requires_grad], turn, trainer)
        elif turn.unshared:
            self._note_thawed(turn, trainer)

    def _drop_gradients(self, turn: Turn, has_closure: bool) -> None:
        """Other optimizers than torch's may not expect a missing gradient: their step is undone."""
        assert self.trainer is not None
        held = [(each, each.grad) for each in turn.tensors if each.grad is not None]
        if has_closure:
            for _, gradient in held:
                gradient.zero_()
        elif turn.trusted:
            for tensor, _ in held:
                tensor.grad = None
            self._undo.append(partial(_give_back, held))
        else:
            self._undo.append(partial(self.trainer.restore, set(turn.tensors)))

    def after(self, optimizer: Optimizer) -> None:
        self.undo()
        turn, self.turn, trainer = self.turn, None, self.trainer
        if turn is None:
            self._after_extra(optimizer)
            self._stale = False if self.trainer is not trainer else self._stale
        elif trainer is not None:
            trainer.lr_schedule.watch(optimizer)
            if self._ends_iteration(turn):
                self._end_iteration(trainer)
            elif trainer.ending.finished:
                trainer.restore(set(turn.tensors))
        if self.trainer is not None:
            self.trainer.rewrites.accept()

    def _end_iteration(self, trainer: DiLoCoTrainer) -> None:
        self._stale = False
        trainer.audit.step_ends(self._trusted)
        if self.uneven_steps is None:
            trainer.step()
        else:
            self.uneven_steps += 1

    def _defer(self, optimizer: Optimizer, backward_pass: int) -> bool:
        """FSDP cannot be disturbed within a backward pass, so its turns are counted afterwards."""
        trainer, (latest, waiting) = self.trainer, self._deferred
        sharded = trainer is not None and any(root.sharded for root in trainer.structure.roots)
        if not (sharded or any(map(is_dtensor, optimizers.parameters_of(optimizer)))):
            return False
        if latest != backward_pass:
            waiting = []
            self._deferred = backward_pass, waiting
            private.after_backward_pass(self._count_deferred)
        waiting.append(optimizer)
        return True

    def _count_deferred(self) -> None:
        (_, waiting), self._deferred = self._deferred, (None, [])
        for optimizer in waiting:
            self.turn = self._turn_of(optimizer, has_closure=False, stepped=True)
            if self.turn is not None and self.trainer is not None:
                self.trainer.rewrites.accept()
                self._begin_turn(self.turn, has_closure=True)
            self.after(optimizer)


def _give_back(held: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, gradient in held:
        tensor.grad = gradient
