"""`zeroband doctor --gpu`, with the stand-in accelerator for its GPUs."""

import multiprocessing
import os
import re
import time

import pytest
import torch

from tests.support import devices, stand_in
from tests.support.cluster import FORKS, command, finish
from zeroband_ext.cli import gpu_check
from zeroband_ext.cli.gpu_reference import OVERLAP, Case
from zeroband_ext.cli.main import main

LOOSEST = Case(torch.bfloat16, OVERLAP)
COST = r"\d+\.\d ms \(\d+\.\d\d s per billion parameters\)"


def sound(index):
    return stand_in.install("side_first" if index % 2 else "default_first")


def deaf_to_waits(index):
    device = stand_in.install("side_first")
    torch.Stream.wait_stream = lambda *_: None
    return device


def deaf_to_events(index):
    device = stand_in.install("default_first")
    torch.Stream.wait_event = lambda *_: None
    return device


def broken(index):
    raise RuntimeError("out of memory")


def crashing(index):
    os._exit(1)


def hanging(index):
    time.sleep(600)


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(open_gpu, gpus=1):
        machine = gpu_check.Machine(["Stand-in"] * gpus, open_gpu, FORKS)
        monkeypatch.setattr(gpu_check, "this_machine", lambda: machine)
        before = multiprocessing.active_children()
        status = main(["doctor", "--gpu"])
        assert {*multiprocessing.active_children()} <= {*before}
        return status, capsys.readouterr().out

    monkeypatch.setattr(gpu_check, "ROWS", 3)
    return run


def passed(output):
    return re.findall(
        rf"ok +(.*): matches the reference\s+training thread {COST}; GPU {COST}", output
    )


def test_it_checks_and_times_every_case(doctor):
    status, output = doctor(sound)
    assert status == 0, output
    assert passed(output) == [
        f"on one GPU, {dtype}, {word} overlap"
        for dtype in ("float32", "bfloat16")
        for word in ("without", "with")
    ]


def test_it_uses_every_gpu(doctor, monkeypatch):
    monkeypatch.setattr(gpu_check, "CASES", [LOOSEST])
    status, output = doctor(sound, gpus=3)
    assert status == 0 and "3 x Stand-in" in output, output
    assert passed(output) == [f"on one GPU, {LOOSEST}", f"on 3 GPUs, with DDP, {LOOSEST}"]


@pytest.mark.parametrize(
    ("open_gpu", "text"), [(deaf_to_waits, "non-finite"), (deaf_to_events, "the weights are wrong")]
)
def test_a_missing_wait_fails_it(doctor, monkeypatch, open_gpu, text):
    monkeypatch.setattr(gpu_check, "CASES", [LOOSEST])
    status, output = doctor(open_gpu)
    assert status == 1
    assert f"FAIL on one GPU, {LOOSEST}" in output and text in output, output


@pytest.mark.parametrize(
    ("open_gpu", "text"),
    [(broken, "RuntimeError: out of memory"), (crashing, "has crashed"), (hanging, "no result in")],
)
def test_a_rank_that_fails_is_named_and_none_is_left(doctor, monkeypatch, open_gpu, text):
    if open_gpu is hanging:
        monkeypatch.setattr(gpu_check, "CASE_SECONDS", 0.2)
    status, output = doctor(open_gpu)
    assert status == 1
    assert "FAIL on one GPU" in output and text in output and "(GPU 0)" in output


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor", "--gpu"]) == 1
    assert re.match(r"FAIL torch \S+ finds no GPU", capsys.readouterr().out)


@devices.needs_a_gpu
@pytest.mark.launching
def test_it_passes_on_this_machines_gpus():
    status, output = finish(command("doctor", "--gpu"), seconds=600)
    assert status == 0, output
