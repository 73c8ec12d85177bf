"""Ways in which a stock script saves and resumes."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)


class Pickled:
    """Rank 0 saves with torch.save."""

    def __init__(self, onto_the_device=False):
        self.onto_the_device = onto_the_device

    def save(self, script, path):
        weights = script.weights()
        if hasattr(script.optimizer, "consolidate_state_dict"):
            script.optimizer.consolidate_state_dict()
        if script.rank == 0:
            torch.save({"model": weights, "optimizer": script.optimizer.state_dict()}, path)
        dist.barrier()

    def load(self, script, path):
        place = script.device if self.onto_the_device else None
        saved = torch.load(path, place, weights_only=True)
        getattr(script.model, "module", script.model).load_state_dict(saved["model"])
        script.optimizer.load_state_dict(saved["optimizer"])


class Distributed:
    def __init__(self, **options):
        self.options = StateDictOptions(**options)

    def get(self, script):
        model, optimizer = get_state_dict(script.model, script.optimizer, options=self.options)
        return {"model": model, "optimizer": optimizer}

    def set(self, script, state):
        set_state_dict(
            script.model,
            script.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self.options,
        )

    def save(self, script, path):
        dcp.save(self.get(script), checkpoint_id=path)

    def load(self, script, path):
        dcp.load(state := self.get(script), checkpoint_id=path)
        self.set(script, state)


class Asynchronous(Distributed):
    def save(self, script, path):
        group = dist.new_group(backend="gloo")
        script.saving = dcp.async_save(self.get(script), checkpoint_id=path, process_group=group)


class Full(Distributed):
    def __init__(self):
        super().__init__(full_state_dict=True)

    def save(self, script, path):
        state = self.get(script)
        if script.rank == 0:
            torch.save(state, path)
        dist.barrier()

    def load(self, script, path):
        self.set(script, torch.load(path, weights_only=True))


class InPlace:
    """Hands the optimizer's own state to dcp.load, and never calls load_state_dict."""

    def get(self, script):
        get_state_dict(script.model, script.optimizer)
        return {"model": script.model.state_dict(), "state": script.optimizer.state_dict()["state"]}

    def save(self, script, path):
        dcp.save(self.get(script), checkpoint_id=path)

    def load(self, script, path):
        dcp.load(self.get(script), checkpoint_id=path)


def save(script, method, folder, name=None):
    method.save(script, folder / (name or script.name))


def resume(script, method, folder, steps, name=None):
    method.load(script, folder / (name or script.name))
    script.steps = steps
