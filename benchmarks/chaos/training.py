"""What a rank does: an ordinary training script, which also says what state it holds."""

import hashlib
import itertools
import json
import logging
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import zeroband_ext
from zeroband_ext._session import process_state
from zeroband_ext._training import record

INPUTS, OUTPUTS = 32, 2304  # More values than one chunk holds.
ROWS, BATCH = 256, 16
LABEL_NOISE = 0.1  # So that updates never die away.
STEPS_PER_ROUND = 2
STEP_SECONDS = 0.2
ROUNDS_PER_SAVE = 3
# The first launch hurries through these and later ones dawdle, so no new history overtakes it.
FIRST_ROUNDS = 20
DAWDLING_STEP_SECONDS = 0.6

Tell = Callable[..., None]  # Takes the kind of news, and its fields as keywords.


class Task:
    """Learning a linear map from noisy samples. A fresh model's loss is about 1."""

    def __init__(self) -> None:
        dice = torch.Generator().manual_seed(0)
        teacher = torch.randn(INPUTS, OUTPUTS, generator=dice) / INPUTS**0.5
        self._inputs = torch.randn(ROWS + BATCH, INPUTS, generator=dice)
        self._labels = self._inputs @ teacher
        self._labels[:ROWS] += LABEL_NOISE * torch.randn(ROWS, OUTPUTS, generator=dice)

    def loss(self, model: nn.Module, first_row: int) -> Tensor:
        rows = slice(first_row, first_row + BATCH)
        return mse_loss(model(self._inputs[rows]), self._labels[rows])

    def held_out_loss(self, model: nn.Module) -> float:
        with torch.no_grad():
            return self.loss(model, ROWS).item()


def new_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Linear(INPUTS, OUTPUTS)
    return model, torch.optim.SGD(model.parameters(), lr=0.05 * OUTPUTS, momentum=0.5)


def outer_arrays(checkpoint: dict[str, Any]) -> list[Tensor]:
    # Before the first step there is no inner state for them to stand beside.
    saved = checkpoint["optimizer"]
    entries = sorted((saved["state"] | saved.get("zeroband", {})).items())
    return [entry[key] for _, entry in entries for key in (record.ANCHOR, record.MOMENTUM)]


def digest(tensors: list[Tensor]) -> str:
    summary = hashlib.sha1()
    for tensor in tensors:
        summary.update(tensor.numpy())
    return summary.hexdigest()[:12]


class _Warnings(logging.Handler):
    def __init__(self, tell: Tell) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell

    def emit(self, entry: logging.LogRecord) -> None:
        self._tell("warning", text=entry.getMessage()[:1000])


class Script:
    def __init__(self, task: Task, folder: Path, tell: Tell) -> None:
        self._task, self._folder, self._tell = task, folder, tell
        torch.default_generator.manual_seed(os.getpid())
        self._model, self._optimizer = new_model()
        logging.getLogger().addHandler(_Warnings(tell))

    def _show_state(self, occasion: str, saves: bool) -> None:
        process = process_state.current
        assert process is not None and process.trainer is not None
        version = json.loads(process.trainer.schedule.save())["version"]
        state = {key: version[key] for key in ("id", "history", "round", "work")}
        state["coordinator"] = process.session.view()["coordinator"]["name"]
        # Between rounds the weights are an island's own. After one, they are the anchor.
        if occasion == "committed":
            state["weights"] = digest([each.detach() for each in self._model.parameters()])
        if saves or occasion == "entered":
            checkpoint = {
                "model": self._model.state_dict(),
                "optimizer": self._optimizer.state_dict(),
            }
            state["outer"] = digest(outer_arrays(checkpoint))
        if dist.get_rank() == 0:
            state["loss"] = self._task.held_out_loss(self._model)
        self._tell(occasion, **state)
        if saves and dist.get_rank() == 0:
            path = self._folder / f"{time.monotonic_ns():020}-{state['history']}-{state['work']}.pt"
            torch.save(checkpoint, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)

    def _save_and_exit(self, *_: object) -> None:
        self._show_state("saved", saves=True)
        sys.exit(0)

    def train(self, checkpoint: Path | None, hurries: bool) -> None:
        if checkpoint:
            saved = torch.load(checkpoint)
            self._model.load_state_dict(saved["model"])
            self._optimizer.load_state_dict(saved["optimizer"])
        model = self._model
        if dist.get_world_size() > 1:
            model = nn.parallel.DistributedDataParallel(model)
        self._tell("heard", round=zeroband_ext.status().round)
        zeroband_ext.sync()
        signal.signal(signal.SIGTERM, self._save_and_exit)
        self._show_state("entered", saves=False)
        dice, noted = random.Random(os.getpid()), zeroband_ext.status().round
        first_pace = 0 if hurries else DAWDLING_STEP_SECONDS
        for commits in itertools.count(1):
            while (number := zeroband_ext.status().round) == noted:
                time.sleep(first_pace if number < FIRST_ROUNDS else STEP_SECONDS)
                self._optimizer.zero_grad()
                self._task.loss(model, dice.randrange(ROWS - BATCH)).backward()
                self._optimizer.step()
            noted = number
            due = number >= FIRST_ROUNDS and (
                number == FIRST_ROUNDS or commits % ROUNDS_PER_SAVE == 0
            )
            self._show_state("committed", saves=due)
