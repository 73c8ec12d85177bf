"""What this process has of a run. It outlives the process group, for a save made after it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeroband_ext._island import Island
    from zeroband_ext._training.trainer import Trainer


@dataclass
class Presence:
    island: "Island"
    trainer: "Trainer | None" = None
    explicit: bool = False  # The trainer belongs to a DiLoCo object, not to the optimizer hook.
    # Joins the run with the optimizers that exist, unless that has been done. True if it had not.
    start: Callable[[], bool] | None = None
    groups: dict[str, Any] = field(default_factory=dict)
    caller: Any = None
    ended: bool = False  # By the script. An island that has failed goes on raising at each round.

    def close(self) -> None:
        if self.ended or not self.island.in_this_process:
            return
        self.ended = True
        self.island.close()
        if self.caller is not None:
            self.caller.close()
        if self.trainer is not None:
            self.trainer.close()


# None unless the latest default process group was a zeroband one with a coordinator.
presence: Presence | None = None


def live() -> Presence | None:
    return presence if presence is not None and not presence.island.closed else None
