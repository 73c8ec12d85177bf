"""What this process has of a run. It outlives the process group, for a save made after it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeroband_ext._session.session import Session
    from zeroband_ext._training.reports import Reports
    from zeroband_ext._training.trainer import Trainer


@dataclass
class ProcessState:
    session: "Session"
    trainer: "Trainer | None" = None
    explicit: bool = False  # The trainer belongs to a DiLoCo object, not to the optimizer hook.
    # Joins the run with the optimizers that exist, unless that has been done. True if it had not.
    start: Callable[[], bool] | None = None
    review: Callable[[], None] | None = None  # At the end, warns of training that went unseen.
    groups: dict[str, Any] = field(default_factory=dict)
    caller: Any = None
    reports: "Reports | None" = None
    stop_exports: Callable[[], None] | None = None
    ended: bool = False  # By the script. An island that has failed goes on raising at each round.

    @property
    def global_step(self) -> int:
        trainer = self.trainer
        if trainer is not None and trainer.joined:
            return trainer.schedule.global_step
        return int(self.session.view()["state"]["step"])

    def close(self) -> None:
        if self.ended or not self.session.in_this_process:
            return
        self.ended = True
        trainer = self.trainer
        try:
            if trainer is not None and trainer.joined and trainer.settings.mode == "diloco":
                trainer.checksums.total()  # For a save that comes after this.
                self.session.hand_over(final=trainer.ending.finished)
        finally:
            self.session.close()
            if self.stop_exports is not None:
                self.stop_exports()
        if self.caller is not None:
            self.caller.close()
        if trainer is not None:
            trainer.close()
        if self.review is not None and not self.explicit:
            self.review()


# None unless the latest default process group was a zeroband one with a coordinator.
current: ProcessState | None = None


def live() -> ProcessState | None:
    return current if current is not None and not current.session.closed else None
