"""At which of its steps an island holds a round. Every rank computes the same from outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass

from zeroband_ext._config.settings import Settings

# With H as a time, the first round comes after this many steps, which show the island's pace.
CALIBRATION_STEPS = 4


@dataclass
class Tally:
    sent_at: list[int]  # For each fragment, the step at which it was last sent.
    steps: int = 0
    round_at: int = 0  # The step at which the latest round began.
    gap: int = 0  # Steps from there to the next.

    @property
    def due(self) -> bool:
        return self.steps - self.round_at >= self.gap

    def send(self, fragment: int) -> tuple[int, int]:
        """Returns the steps behind this fragment, and the steps that no round has counted."""
        counts = self.steps - self.sent_at[fragment], self.steps - self.round_at
        self.sent_at[fragment] = self.round_at = self.steps
        return counts

    def take_back(self, fragment: int, weight: int, steps: int) -> None:
        self.sent_at[fragment] -= weight
        self.round_at -= steps

    def forget_progress(self) -> None:
        self.sent_at = [self.steps] * len(self.sent_at)


def gap_before(round_: int, settings: Settings) -> int:
    """Steps between the start of round `round_` and of the next, where no pace is known."""
    period, fragments = settings.sync_every.steps, settings.fragments
    if not period:
        return max(CALIBRATION_STEPS, settings.overlap + 1)
    turn = round_ % fragments
    return period * (turn + 1) // fragments - period * turn // fragments


def paced_gap(own_pace: float, paces: Sequence[float], settings: Settings) -> int:
    """The slowest island takes a whole number of steps, and the others fill the same time."""
    least = settings.overlap + 1
    slowest = max(paces)
    seconds = (
        max(least, round(settings.sync_every.seconds / settings.fragments / slowest)) * slowest
    )
    return max(least, round(seconds / own_pace))
