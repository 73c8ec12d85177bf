"""The trainers that state exactly how many steps they will take."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Progress(NamedTuple):
    """A training stack's own count."""

    step: int  # The one being taken, from 1.
    total: int
    skip_to_end: Callable[[], None]  # Makes the stack save and stop as if it had taken them all.


def _hugging_face(trainer: Any) -> Progress | None:
    state = getattr(trainer, "state", None)
    if not getattr(state, "max_steps", 0):
        return None

    def skip_to_end() -> None:
        state.global_step = state.max_steps - 1  # type: ignore[union-attr]

    return Progress(state.global_step + 1, state.max_steps, skip_to_end)  # type: ignore[union-attr]


def _torchtitan(trainer: Any) -> Progress | None:
    if not hasattr(trainer, "should_continue_training"):
        return None
    total = trainer.config.training.steps
    if not hasattr(trainer, "engine"):  # Before 0.4, the trainer counts a step as it begins.
        return Progress(trainer.step, total, functools.partial(setattr, trainer, "step", total))
    engine = trainer.engine

    # The engine sets its count after the step, so the count is moved before the next one.
    def skip_and_continue() -> bool:
        engine.num_completed_steps = max(engine.num_completed_steps, total - 1)
        del trainer.should_continue_training
        return bool(trainer.should_continue_training())

    def skip_to_end() -> None:
        trainer.should_continue_training = skip_and_continue

    return Progress(engine.num_completed_steps + 1, total, skip_to_end)


READERS = {"/transformers/trainer.py": _hugging_face, "/torchtitan/trainer.py": _torchtitan}


@functools.cache
def reader_for(filename: str) -> Callable[[Any], Progress | None] | None:
    """How to read the progress of the `self` of a method in this file, if it is a trainer's."""
    return next((read for end, read in READERS.items() if filename.endswith(end)), None)
