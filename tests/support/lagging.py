"""An island that is behind its run, as far as a learning-rate scheduler can tell."""

from types import SimpleNamespace

import torch

from zeroband_ext._session import process_state
from zeroband_ext._training.lr_schedule import ScheduleFollower

TOTAL = 200
POSITIONS = {"late": lambda n: n + 120, "slow": lambda n: 2 * n}


class Island:
    """Stands for a trainer. Its position in the run follows from its own step."""

    def __init__(self, monkeypatch, position, total=TOTAL):
        self.position = position
        self.schedule = SimpleNamespace(
            steps=0, global_step=0, total=total, pinned=False, finished=False
        )
        self.settings = SimpleNamespace(tuned=True)
        self.optimizer = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)], 1, 0.9)
        self.structure = SimpleNamespace(local_parameters={weight})
        self.lr_schedule = ScheduleFollower(self)
        monkeypatch.setattr(process_state, "current", SimpleNamespace(trainer=self))

    def rates(self, after_step):
        """After each of the script's steps."""
        rates = []
        for step in range(1, TOTAL + 1):
            self.optimizer.step()
            self.lr_schedule.watch(self.optimizer)
            self.schedule.steps, self.schedule.global_step = step, min(self.position(step), TOTAL)
            self.lr_schedule.after_step()
            after_step(step)
            rates.append(self.optimizer.param_groups[0]["lr"])
        return rates
