"""On the stand-in accelerator: the training thread waits for nothing, and every wait is needed."""

import ast
import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import zeroband_ext
from tests.support import devices, layouts, linear, reference, stand_in, toy
from tests.support.cluster import together
from tests.support.devices import PERIOD, STAND_IN
from zeroband_ext._model import samples
from zeroband_ext._session import process_state
from zeroband_ext._training import device
from zeroband_ext._training.round_buffers import RoundBuffers

runs, runs_of_a_module = devices.runs, devices.runs_of_a_module
BALLAST = 20_001
# Batches, the other parameters, and the audit's samples of one round.
SMALL_BYTES = 12_000
# The first two rounds also compare the islands' data. After these steps none is in flight.
WARM_STEPS = 2 * PERIOD + 3


@pytest.mark.parametrize(("dtype", "fragments"), [(torch.float32, 2), (torch.bfloat16, 1)])
def test_a_period_with_overlap_never_waits_and_moves_each_value_once(runs, dtype, fragments):
    def count(script):
        script.join(ballast=BALLAST, dtype=dtype)
        for _ in range(WARM_STEPS):
            script.step()
        with stand_in.counting() as counts:
            for _ in range(period):
                script.step()
        return counts

    period = fragments * PERIOD
    islands = runs.start(STAND_IN, sync_every=period, fragments=fragments, overlap=1)
    for own, every in together(islands, count):
        assert (own.synchronisations, every.blocking_copies) == (0, 0)
        for moved in (every.bytes_down, every.bytes_up):
            assert 0 <= moved - dtype.itemsize * BALLAST < fragments * SMALL_BYTES


def test_rounds_that_follow_each_other_closely_never_wait_either(runs):
    def count(script):
        script.join()
        script.train(6)
        with stand_in.counting() as (own, _):
            for _ in range(4):
                script.step()
        return own.synchronisations

    assert together(runs.start(STAND_IN, sync_every=2, overlap=1), count) == [0, 0]


@pytest.mark.parametrize("overlap", [0, 1])
def test_each_of_two_replicas_copies_down_half(runs, overlap):
    def count(script):
        script.join(layouts.ddp, ballast=BALLAST, dtype=torch.bfloat16)
        down = up = 0
        for _ in range(PERIOD + overlap):
            script.backward()  # The stand-in's collectives go through the host.
            with stand_in.counting() as (_, every):
                script.optimizer.step()
            down, up = down + every.bytes_down, up + every.bytes_up
        return down, up

    a, _ = runs.start(STAND_IN, 2, "a", min_islands=1, overlap=overlap)
    for down, up in a.start(count).of_each_rank():
        assert 0 <= down - BALLAST < SMALL_BYTES
        assert 0 <= up - 2 * BALLAST < SMALL_BYTES


WAITS = {"wait_event", "wait_stream", "synchronize", "record_stream"}
SIZES = {"first": (BALLAST,), "second": (5, 4)}
STEPS = 4 * PERIOD + 2


def waits_in_the_source():
    package = Path(zeroband_ext.__file__).parent
    return {
        (path.name, node.lineno)
        for folder in ("_model", "_training")
        for path in (package / folder).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr in WAITS
        and ast.unparse(node.func.value) != "device"  # The module, whose own wait is listed.
    }


@contextlib.contextmanager
def without(removed):
    """That line's wait does nothing. Yields the lines whose waits are reached."""

    def replacement(original):
        def wait(*args):
            caller = sys._getframe(1)
            reached.add(line := (Path(caller.f_code.co_filename).name, caller.f_lineno))
            return None if line == removed else original(*args)

        return wait

    reached = set()
    with contextlib.ExitStack() as stack:
        for owner in (torch.Stream, torch.Event, torch.Tensor):
            for name in WAITS & vars(owner).keys():
                stack.enter_context(mock.patch.object(owner, name, replacement(vars(owner)[name])))
        yield reached


def train_with_an_edit(script, after_step, edit):
    model = linear.Model(0, SIZES).to(script.device)
    optimizer = linear.sgd(model.parameters())
    zeroband_ext.sync()
    for step in range(STEPS):
        model("a", step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == after_step:
            edit(model)
    return {name: each.cpu() for name, each in linear.weights_of(model).items()}


def rounds_are_right(script, expected):
    def repack(model):  # As a library that packs weights anew does, during the copy.
        model.first.data = model.first.data.clone()

    weights = train_with_an_edit(script, PERIOD - 1, repack)
    return all(torch.allclose(weights[k], expected[k], 0, 1e-4) for k in expected)


def a_sample_is_right(script):
    return samples.take([torch.ones(3, device=script.device)]).eq(1).all().item()


def unpinning_follows_the_copies(script):
    class Owner:
        pass

    owner, host = Owner(), torch.ones(4)
    assert device.pin(host, [script.device], owner)
    first = host.to(script.device, non_blocking=True)
    with device.side_stream(script.device):
        second = host.to(script.device, non_blocking=True)
    del owner
    torch.accelerator.synchronize()
    return first.tolist() == second.tolist() == [1] * 4


def attempt(script, trial, order, removed):
    stand_in.set_order(order)
    with without(removed) as reached:
        try:
            return trial(script), reached
        except RuntimeError as error:
            if not any(text in str(error) for text in ("non-finite", "was unregistered")):
                raise
            return False, reached


@pytest.mark.parametrize("order", stand_in.ORDERS)
def test_weights_that_are_swapped_out_as_a_round_begins_are_sent_as_they_were(runs, order):
    step = 3 * PERIOD - 1

    def swap(model):
        kept = [each.data.clone() for each in model.parameters()]
        for each in model.parameters():
            each.data.zero_()
        model("a", step).item()
        assert process_state.current.trainer._flight.work.wait(30).name == "done"
        for each, values in zip(model.parameters(), kept, strict=True):
            each.data.copy_(values)

    def train(script):
        stand_in.set_order(order)
        return train_with_an_edit(script, step, swap)

    a, _ = runs.start(STAND_IN, names="a", min_islands=1, overlap=2)
    (expected,) = linear.streamed(SIZES, "a", STEPS, PERIOD, overlap=2)
    toy.assert_close(a.do(train), expected, 1e-4)


def test_the_removal_of_any_wait_is_caught(runs):
    def run(trial, removed):
        a, _ = runs.start(STAND_IN, names="a", min_islands=1, overlap=2)
        return a.do(attempt, *trial, removed)

    (expected,) = linear.streamed(SIZES, "a", STEPS, PERIOD, overlap=2)
    rounds = functools.partial(rounds_are_right, expected=expected)
    trials = [
        (a_sample_is_right, "lazy"),
        (unpinning_follows_the_copies, "lazy"),
        (rounds, "default_first"),
        (rounds, "side_first"),
    ]
    reached = {}
    for trial in trials:
        right, reached[trial] = run(trial, None)
        assert right, trial
    waits = waits_in_the_source()
    assert len(waits) >= 10
    for wait in sorted(waits):
        verdicts = (run(trial, wait)[0] for trial in trials if wait in reached[trial])
        assert not all(verdicts), f"no trial needs {wait}"


def test_a_dpu_round_that_starts_before_the_last_mean_has_left_is_caught(runs):
    def train(script):
        release = RoundBuffers.release

        def early(buffers, flight, mode, after_writes=False):
            release(buffers, flight, mode)

        stand_in.set_order("lazy")
        with mock.patch.object(RoundBuffers, "release", early):
            script.build(inner=toy.sgd)
            return script.train(4)

    a, _ = runs.start(STAND_IN, names="a", min_islands=1, mode="dpu")
    with pytest.raises(AssertionError):
        toy.assert_close(a.do(train), reference.data_parallel(["a"] * 4, toy.sgd, delayed=True))


def test_a_reported_tensor_is_not_waited_for_and_arrives(runs):
    def count(script):
        script.join()
        with stand_in.counting() as (own, _):
            for number in range(3):
                zeroband_ext.report(loss=toy.upload(torch.tensor(number + 0.5), script.device) * 2)
        torch.accelerator.synchronize()
        script.step()
        loss = process_state.current.session.metrics.numbers["loss"]["value"]
        return own.synchronisations, own.blocking_copies, loss

    assert together(runs.start(STAND_IN), count) == [(0, 0, 5)] * 2
