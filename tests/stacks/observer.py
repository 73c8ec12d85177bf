"""Watches a stock script from outside: notes its batches, rates and weights, and sets its pace.

Every model here begins with an embedding, and takes one batch for each step.
"""

import json
import logging
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support.cluster import eventually

HOLD_SECONDS = 900


def _local(parameter):
    values = getattr(parameter, "ds_tensor", parameter)  # ZeRO 3 keeps a rank's part aside.
    values = values.to_local() if hasattr(values, "to_local") else values
    return values.detach().clone()


class Observer:
    def __init__(self, folder, hold_after, pause):
        self._folder, self._hold_after, self._pause = Path(folder), hold_after, pause
        self._rank = os.environ["RANK"]
        self._entered, self._model, self._embedding = [], None, None
        self._batches = 0
        warnings = logging.FileHandler(self._folder / "warnings")
        warnings.setLevel(logging.WARNING)
        logging.getLogger("zeroband").addHandler(warnings)
        nn.modules.module.register_module_forward_pre_hook(self._see)
        register_optimizer_step_pre_hook(self._note_rate)

    def _note_rate(self, optimizer, *_):
        if (rate := optimizer.param_groups[0].get("lr")) is not None:  # Not a mere container.
            with open(self._folder / f"rates-{self._rank}", "a") as file:
                print(float(rate), file=file)

    def _see(self, module, inputs):
        if self._model is None:
            self._entered.append(module)
            if isinstance(module, nn.Embedding):
                self._model = next(each for each in self._entered if module in each.modules())
                self._embedding = module
                self._entered.clear()
        if module is not self._embedding or not torch.is_grad_enabled():
            return
        if self._batches == self._hold_after:
            (self._folder / f"held-{self._rank}").touch()
            eventually((self._folder / "release").exists, "the test", HOLD_SECONDS)
        time.sleep(self._pause)
        self._batches += 1
        with open(self._folder / f"batches-{self._rank}", "a") as file:
            print(json.dumps(_local(inputs[0]).flatten().tolist()), file=file)

    def finish(self):
        weights = {name: _local(each) for name, each in self._model.named_parameters()}
        torch.save(weights, self._folder / f"weights-{self._rank}")
