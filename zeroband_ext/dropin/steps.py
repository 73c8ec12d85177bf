"""The optimizer hook: turns a script's calls of `optimizer.step()` into the trainer's steps."""

import abc
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zeroband_ext._log import log
from zeroband_ext._process import Presence
from zeroband_ext._training.diloco import DiLoCoTrainer
from zeroband_ext._training.gradients import GradientTrainer
from zeroband_ext._training.trainer import Trainer
from zeroband_ext.dropin import optimizer_state, optimizers
from zeroband_ext.dropin.iterations import Iterations

OPTIMIZER_FILE = sys.modules[Optimizer.__module__].__file__
WATCHED_PARAMETERS = 8

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_hook: "Hook | None" = None


def install(presence: Presence) -> None:
    global _hook
    _register()
    diloco = presence.island.settings.mode == "diloco"
    _hook = DiLoCoHook(presence) if diloco else GradientHook(presence)
    presence.start = _hook.start_now


@functools.cache
def _register() -> None:
    optimizers.install()
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _is_training_step() -> bool:
    """False within another optimizer's step, and for the step that makes a checkpoint template."""
    steps = 0
    frame: Any = sys._getframe(2)
    while frame is not None:
        name = frame.f_code.co_name
        if name == "wrapper":
            steps += frame.f_code.co_filename == OPTIMIZER_FILE
        elif name == "_init_optim_state":
            return False
        frame = frame.f_back
    return steps <= 1


def _active() -> "Hook | None":
    return _hook if _hook and not (_hook.presence.explicit or _hook.presence.ended) else None


@torch._disable_dynamo
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    hook = _active()
    return hook.before(optimizer, args, kwargs) if hook and _is_training_step() else None


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if hook := _active():
        optimizer_state.note_step(optimizer)
        if _is_training_step():
            hook.after(optimizer)
        hook.note_weights()


def _trainable(optimizer: Optimizer) -> list[Tensor]:
    return [each for each in optimizers.parameters_of(optimizer) if each.requires_grad]


class Hook(abc.ABC):
    def __init__(self, presence: Presence) -> None:
        self.presence = presence
        # For each optimizer, how many parameters it had at its last step, and those not trained.
        self._known: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[Tensor]]]
        self._known = weakref.WeakKeyDictionary()
        self._watched: list[Tensor] = []
        self._versions: list[int] = []

    @abc.abstractmethod
    def start_now(self) -> bool: ...

    @abc.abstractmethod
    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None: ...

    @abc.abstractmethod
    def after(self, optimizer: Optimizer) -> None: ...

    def note_weights(self) -> None:
        """What an optimizer has written is no rewrite by the script."""
        self._versions = [each._version for each in self._watched]

    def _prepare(self, trainer: Trainer) -> None:
        gc.collect()
        parameters = dict.fromkeys(p for each in optimizers.live() for p in _trainable(each))
        if not optimizers.live():
            raise RuntimeError("there is nothing to share yet: make an optimizer, or a DiLoCo")
        trainer.prepare(list(parameters), optimizer_state.loaded())
        self.presence.trainer = trainer
        optimizer_state.forget_loaded()

    def _added_to(self, optimizer: Optimizer, trainer: Trainer) -> Sequence[Tensor]:
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        known_count, frozen = self._known.get(optimizer, (-1, []))
        if count == known_count and not any(each.requires_grad for each in frozen):
            return ()
        others = [p for p in optimizers.parameters_of(optimizer) if p not in trainer.holdings]
        self._known[optimizer] = count, [each for each in others if not each.requires_grad]
        added = [each for each in others if each.requires_grad]
        if added:
            log.info("%d more parameters are being trained, and join the rounds", len(added))
        return added


class DiLoCoHook(Hook):
    def __init__(self, presence: Presence) -> None:
        super().__init__(presence)
        self._trainer = DiLoCoTrainer(presence.island, presence.island.settings)
        self._iterations = Iterations(set())
        self._covers: dict[int, set[int]] = {}
        self._stale: set[Tensor] = set()  # Their gradients were taken at weights since replaced.

    def start_now(self) -> bool:
        trainer = self._trainer
        if trainer.joined:
            return False
        self._prepare(trainer)
        owned = {id(each): set(_trainable(each)) for each in optimizers.live()}
        self._iterations = Iterations({key for key, own in owned.items() if own})
        self._covers = {key: {k for k in owned if owned[k] <= own} for key, own in owned.items()}
        parameters = list(trainer.holdings)
        self._watched = parameters[:: len(parameters) // WATCHED_PARAMETERS + 1]
        self._replaced = trainer.join()
        return True

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        trainer = self._trainer
        if not trainer.joined:
            optimizers.note(optimizer)
            self.start_now()
            self._stale = set(trainer.holdings) if self._replaced else set()
        else:
            self._check_for_rewrite()
            if self._iterations.ends_before(id(optimizer)):
                self._step()
        if (added := self._added_to(optimizer, trainer)) and trainer.extend(added):
            self._stale.update(added)
        if self._stale:
            for parameter in self._stale.intersection(optimizers.parameters_of(optimizer)):
                parameter.grad = None

    def after(self, optimizer: Optimizer) -> None:
        if self._iterations.ends_after(id(optimizer), self._covers.pop(id(optimizer), set())):
            self._step()

    def _step(self) -> None:
        self._stale.clear()
        self._trainer.step()

    def _check_for_rewrite(self) -> None:
        versions = [each._version for each in self._watched]
        if self._versions and versions != self._versions:
            self._watched = []
            log.warning(
                "the script has rewritten weights between two steps. The change counts as this "
                "island's progress, and goes to the whole run at the next round; to roll a run "
                "back, restart it with a new ZEROBAND_RUN"
            )
        self._versions = []


class GradientHook(Hook):
    def __init__(self, presence: Presence) -> None:
        super().__init__(presence)
        self._trainer = GradientTrainer(presence.island, optimizers.live)
        # The gradients that the latest round left for optimizers that have yet to step.
        self._left: dict[int, list[tuple[int, int]]] = {}
        self._undo: Callable[[], None] | None = None

    def start_now(self) -> bool:
        return False  # Joining takes a step's gradient.

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        self.after(optimizer)  # In case the last step raised.
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS steps by each island's own loss; use ZEROBAND_MODE=diloco")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._average(optimizer)
            return None

        def then_average() -> Any:
            loss = closure()
            with torch.no_grad():
                self._average(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], then_average, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_average}

    def after(self, optimizer: Optimizer) -> None:
        if self._undo is not None:
            self._undo()
            self._undo = None

    def _average(self, optimizer: Optimizer) -> None:
        trainer = self._trainer
        optimizers.note(optimizer)
        if self.presence.trainer is None:
            self._prepare(trainer)
        if added := self._added_to(optimizer, trainer):
            trainer.extend(added)
            self._left = {}
        left = self._left.pop(id(optimizer), None)
        if left is None or left != _gradient_marks(optimizer):
            if left is not None and trainer.settings.mode == "dpu":
                raise ValueError(
                    "in dpu mode all optimizers must step on the gradients of one backward pass, "
                    "left as they are in between; use ZEROBAND_MODE=ddp or diloco"
                )
            overflowed = getattr(optimizer, "found_inf", None)
            trainer.average(getattr(optimizer, "grad_scale", None), bool(overflowed))
            others = (each for each in optimizers.live() if each is not optimizer)
            self._left = {id(each): _gradient_marks(each) for each in others}
        if hasattr(optimizer, "found_inf"):
            # GradScaler leaves these for a fused optimizer; the mean is unscaled and finite.
            optimizer.grad_scale = optimizer.found_inf = None  # type: ignore[attr-defined]
        self.after(optimizer)
        self._undo = trainer.impose_rates(optimizer)


def _gradient_marks(optimizer: Optimizer) -> list[tuple[int, int]]:
    gradients = (parameter.grad for parameter in optimizers.parameters_of(optimizer))
    return [(id(each), each._version) for each in gradients if each is not None]
