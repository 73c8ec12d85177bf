"""What someone with only the run's address gets from every stack."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from tests.stacks.runs import assert_equal
from tests.stacks.scripts.tiny import SAVE_EVERY
from tests.support.cluster import command, eventually, finish
from zeroband_ext._model import models

pytestmark = pytest.mark.stacks

# Within the script's folder.
CHECKPOINTS = {
    "titan": "checkpoint/step-*",
    "trainer": "checkpoint-*",
    "deepspeed": "global_step*",
    "megatron": "../a",
    "accelerate": "[0-9]*",
    "lightning": "last.ckpt",
    "composer": "ep*",
}


def zeroband(*words, status=0):
    found, output = finish(command(*words))
    assert found == status and "Traceback" not in output, output
    return output


def test_the_loss_shows_the_model_exports_and_the_run_stops(run, tmp_path):
    stack, live, saved, last = run.stack, *(tmp_path / each for each in ("live", "saved", "last"))
    jobs = [run.start(name, hold_after=SAVE_EVERY + 1) for name in "ab"]
    for job in jobs:
        job.wait_until_held()

    def losses():
        islands = json.loads(zeroband("status", run.address, "--json"))["islands"]
        return [each["reported"]["loss"] for each in islands if "loss" in each["reported"]]

    if stack.family != "megatron":  # Its loss is the script's own business.
        eventually(lambda: len(losses()) == 2, "the loss")
        # The data is random, and there are 64 tokens.
        assert all(0.7 < loss / math.log(64) < 1.3 for loss in losses()), losses()

    assert "WARNING" not in zeroband("export", run.address, "--out", live)
    checkpoint = max(jobs[0].out.glob(CHECKPOINTS[stack.family]))
    if stack.name == "deepspeed_zero3":
        assert "lacks the model's state dict" in zeroband(
            "export", checkpoint, "--out", saved, status=1
        )
    elif not stack.resumes_exactly:  # It saves the wrong parts of the optimizer's state.
        assert "lacks the outer state" in zeroband("export", checkpoint, "--out", saved, status=1)
    else:
        assert "WARNING" not in zeroband("export", checkpoint, "--out", saved)
        # An adapter's file has only the adapter's tensors, without its name.
        whole = {k.replace(".default", ""): each for k, each in load_file(live).items()}
        assert "lora" in stack.name or whole.keys() - load_file(saved).keys() <= {"lm_head.weight"}
        assert_equal(load_file(saved), {name: whole[name] for name in load_file(saved)})

    stop = command("stop", run.address, "--out", last)
    jobs[0].wait(lambda: "is stopping the run" in jobs[0].log, "the order")
    for job in jobs:
        job.release()
    status, output = finish(stop)
    assert status == 0 and "the run has stopped" in output, output
    model = load_file(last)
    for job in jobs:
        job.finish()
        assert not job.warnings
        for label, own in job.weights().items():  # A rank may have only a shard, with padding.
            name = models.join(label.split()[0]).removeprefix("module.")
            assert torch.isin(own[own != 0].float(), model[name].float()).all(), label
            assert own.dtype == model[name].dtype
