"""A user's training script on one rank, in pieces that a test can call."""

import logging
import os
import re
import time

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import zeroband_ext
from tests.support import layouts, toy


class Script:
    def __init__(self):
        self.name = os.environ["TEST_NAME"]
        self.rank = int(os.environ["RANK"])
        self.steps = 0
        self.device = torch.device("cpu")
        self.before_step = lambda: None
        self._groups = 0
        self._last_round = []
        logging.getLogger("zeroband").addFilter(self._read_log)

    def init(self, backend="zeroband", **arguments):
        self._groups += 1
        size = int(os.environ["WORLD_SIZE"])
        store = dist.FileStore(f"{os.environ['TEST_STORE']}-{self._groups}", size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=size, **arguments)

    def build(self, layout=layouts.plain, inner=toy.sgd, seed=0, ballast=0, dtype=torch.float32):
        self.dtype = dtype
        self.model, self.share = layout(toy.model(seed, ballast).to(self.device, dtype))
        self.optimizer = inner(self.model.parameters())

    def batch(self, key=None):
        index, count = self.share
        x, y = toy.batch(self.name, self.steps if key is None else key)
        own = x.chunk(count)[index].to(self.dtype), y.chunk(count)[index]
        return tuple(toy.upload(each, self.device) for each in own)

    def backward(self, key=None):
        x, y = self.batch(key)
        loss = toy.loss(self.model(x), y)
        loss.backward()
        return loss

    def step(self, key=None):
        self.backward(key)
        self.before_step()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return self.weights()

    def join(self, *args, **kwargs):
        self.build(*args, **kwargs)
        zeroband_ext.sync()

    def rounds(self, count=1):
        """Takes its data from the run's step, so that any island can follow any round."""
        for _ in range(3 * count):
            self.step(zeroband_ext.status().global_step)
        return self.weights()

    def rounds_until(self, number):
        while zeroband_ext.status().round < number:
            self.rounds()
        return self.weights()

    def last_round(self):
        """Who was in it, from the log. Every island sees the same."""
        return self._last_round

    def _read_log(self, record):
        if found := re.match(r"round \d+ at step \d+ with (.*): waited", record.getMessage()):
            self._last_round = found[1].split(", ")
        return True

    def until_joined_by(self, name):
        """For islands of one rank. Returns the round through which the newcomer came in."""
        while f"{name} (no steps)" not in self.last_round():
            self.rounds()
            time.sleep(0.02)
        return self.status().round

    def agree(self, value):
        """Rank 0's."""
        box = [value]
        dist.broadcast_object_list(box)
        return box[0]

    def sync(self):
        zeroband_ext.sync()

    def weights(self):
        full = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True))
        return {name: tensor.cpu().clone() for name, tensor in full.items()}

    def status(self):
        return zeroband_ext.status()

    def leave(self):
        dist.destroy_process_group()
