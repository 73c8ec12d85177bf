"""The hook of `ddp` and `dpu`: a round comes before each step on new gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._model.local_parameters import local_of
from zeroband_ext._session.process_state import ProcessState
from zeroband_ext._torch import private
from zeroband_ext._training.gradients import GradientTrainer
from zeroband_ext.dropin import calls, optimizers
from zeroband_ext.dropin.hook import Arguments, Hook
from zeroband_ext.dropin.turns import Turn

Mark = tuple[int, int] | None


def _mark_of(tensor: Tensor) -> Mark:
    return None if tensor.grad is None else (id(tensor.grad), private.version_of(tensor.grad))


class GradientHook(Hook[GradientTrainer]):
    def __init__(self, process: ProcessState) -> None:
        super().__init__(process)
        # The gradients that the latest round left for tensors that have yet to step, by their ids.
        self._left: dict[int, Mark] = {}
        self._deferred: tuple[int | None, list[tuple[Optimizer, dict[Tensor, Tensor]]]] = None, []
        self._replaying = False
        self._counted = False  # This iteration has held a round.

    def _new_trainer(self) -> GradientTrainer:
        return GradientTrainer(self.process.session, optimizers.all_parameters, optimizers.live)

    def start_now(self) -> bool:
        return False  # Joining takes a step's gradient.

    def _join(self, trainer: GradientTrainer, optimizer: Optimizer | None) -> None:
        self._left, self._counted = {}, False

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        self.undo()
        self.turn = None
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS steps by each island's own loss; use ZEROBAND_MODE=diloco")
        if self.uneven_steps is not None:
            raise ValueError("uneven inputs under DDP's join() need ZEROBAND_MODE=diloco")
        if (number := private.backward_pass()) is not None and not self._replaying:
            self._defer(optimizer, number)
            return None
        closure = calls.closure_in(args, kwargs)
        turn = self.turn = self._turn_of(optimizer, closure is not None)
        if turn is None:
            return None
        if closure is None:
            self._average(optimizer, turn)
            return None

        def then_average() -> Any:
            loss = closure()
            with torch.no_grad():
                self._average(optimizer, turn)
            return loss

        if len(args) > 1:
            return (args[0], then_average, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_average}

    def after(self, optimizer: Optimizer) -> None:
        self.undo()
        turn, self.turn, trainer = self.turn, None, self.trainer
        if turn is None:
            self._after_extra(optimizer)
        elif trainer is not None and self._ends_iteration(turn):
            self._end_iteration(trainer)
        elif trainer is not None and trainer.ending.finished:
            trainer.restore(set(turn.tensors))

    def _end_iteration(self, trainer: GradientTrainer) -> None:
        self._counted = False
        trainer.step()

    def _average(self, optimizer: Optimizer, turn: Turn) -> None:
        trainer = self.trainer
        assert trainer is not None
        self.undo()
        if self._iterations.ends_before(turn.key, turn.ids):
            self._end_iteration(trainer)
        self._note_thawed(turn, trainer)
        left = [
            self._left.pop(id(t), "used") == _mark_of(t)
            for t in turn.tensors
            if t in trainer.local_parameters
        ]
        if not (left and all(left)) and not trainer.ending.finished:
            if self._counted and trainer.settings.mode == "dpu":
                raise ValueError(
                    "in dpu mode all optimizers must step on the gradients of one backward pass, "
                    "left as they are in between; use ZEROBAND_MODE=ddp or diloco"
                )
            self._unscale(optimizer, turn, trainer)
            trainer.average(bool(getattr(optimizer, "found_inf", None)), not self._counted)
            self._counted = True
            self._left = {
                id(t): _mark_of(t) for t in trainer.local_parameters if id(t) not in turn.ids
            }
        if hasattr(optimizer, "found_inf"):
            # GradScaler leaves these for a fused optimizer; the mean is unscaled and finite.
            optimizer.grad_scale = optimizer.found_inf = None  # type: ignore[attr-defined]
        trainer.before_optimizer()
        self._undo.append(trainer.impose_rates(optimizer))

    @staticmethod
    def _unscale(optimizer: Optimizer, turn: Turn, trainer: GradientTrainer) -> None:
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for tensor in dict.fromkeys([*trainer.local_parameters, *turn.tensors]):
                if tensor.grad is not None:
                    local_of(tensor.grad).div_(scale.to(tensor.device))

    def _defer(self, optimizer: Optimizer, backward_pass: int) -> None:
        """One round takes all the gradients, so steps within a backward pass wait for its end."""
        latest, waiting = self._deferred
        if latest != backward_pass:
            waiting = []
            self._deferred = backward_pass, waiting
            private.after_backward_pass(self._step_deferred)
        held = {t: t.grad for t in optimizers.parameters_of(optimizer) if t.grad is not None}
        for tensor in held:
            tensor.grad = None
        waiting.append((optimizer, held))

    def _step_deferred(self) -> None:
        (_, waiting), self._deferred = self._deferred, (None, [])
        gradients = {tensor: gradient for _, held in waiting for tensor, gradient in held.items()}
        for tensor, gradient in gradients.items():
            tensor.grad = gradient
        self._replaying = True
        try:
            for optimizer, _ in waiting:
                optimizer.step()
        finally:
            self._replaying = False
            for tensor in gradients:
                tensor.grad = None
