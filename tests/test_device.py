"""Rounds of a model on an accelerator: always on the stand-in, and on CUDA where there is one."""

import os
import signal
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import zeroband_ext
from tests.support import checkpointing, devices, layouts, linear, reference, toy
from tests.support.cluster import command, finish, together
from tests.support.devices import CPU, CUDA, PERIOD, STAND_IN
from tests.support.script import Script
from zeroband_ext._session import process_state
from zeroband_ext._training import device

runs, runs_of_a_module = devices.runs, devices.runs_of_a_module
STEPS = 10
# It outweighs all the rest, so it is one fragment of two. A real copy must be long to lose a race.
BALLAST = {STAND_IN: 20_001, CUDA: 5_000_001}


@pytest.fixture(params=devices.ACCELERATORS)
def kind(request):
    return request.param


def as_on_the_cpu(runs, kind, story, **settings):
    """Returns what `story` gives on each island. The stand-in must give the CPU's bits."""
    islands = runs.start(kind, **settings)
    results = together(islands, story)
    assert not [each for island in islands for each in island.warnings if "float64" not in each]
    if kind == STAND_IN:
        toy.assert_identical(together(runs.start(CPU, **settings), story), results)
    return results


def from_own_seed(ballast, steps=STEPS, **arguments):
    def story(script):
        script.join(seed="ab".index(script.name), ballast=ballast, **arguments)
        return script.train(steps)

    return story


def expected_of(ballast, fragments=1, overlap=0, dtype=torch.float32, steps=STEPS):
    expected = reference.DiLoCo(toy.model(0, ballast).to(dtype), "ab")
    rest = expected.sent()["a"].keys() - {"ballast"}
    parts = [None] if fragments == 1 else [{"ballast"}, rest]
    return expected.stream(steps, PERIOD, parts, overlap)


def assert_rounded_alike(weights, expected, dtype):
    """To a few units in the last place of the largest weight, which is far less than a step."""
    for keys in ({"ballast"}, expected.keys() - {"ballast"}):
        peak = max(float(expected[key].abs().max()) for key in keys)
        toy.assert_close(
            {key: weights[key].float() for key in keys},
            {key: expected[key].float() for key in keys},
            max(1e-5, 2 * torch.finfo(dtype).eps * peak),
        )


@pytest.mark.parametrize(
    ("codec", "fragments", "overlap"),
    [("fp32", 1, 0), ("fp32", 2, 1), ("bf16", 1, 2), ("int8", 1, 1), ("int4", 2, 0)],
)
def test_diloco_matches_the_reference(runs, kind, codec, fragments, overlap):
    settings = {"codec": codec, "fragments": fragments, "overlap": overlap}
    weights = as_on_the_cpu(runs, kind, from_own_seed(BALLAST[kind]), **settings)
    expected = expected_of(BALLAST[kind], fragments, overlap)
    for name, own in zip("ab", weights, strict=True):
        expected.assert_weights_are(name, own, codec)


@pytest.mark.parametrize(
    ("dtype", "overlap"), [(torch.bfloat16, 0), (torch.bfloat16, 2), (torch.float64, 1)]
)
def test_other_dtypes_match_the_reference(runs, kind, dtype, overlap):
    story = from_own_seed(BALLAST[kind], dtype=dtype)
    weights = as_on_the_cpu(runs, kind, story, overlap=overlap)
    expected = expected_of(BALLAST[kind], overlap=overlap, dtype=dtype).sent()
    for name, own in zip("ab", weights, strict=True):
        assert_rounded_alike(own, expected[name], dtype)


@pytest.mark.parametrize("mode", ["ddp", "dpu"])
def test_gradient_modes_match_the_reference(runs, kind, mode):
    def story(script):
        script.build(inner=toy.adam, seed="ab".index(script.name), ballast=ballast)
        return script.train(5)

    ballast = BALLAST[kind]
    weights = as_on_the_cpu(runs, kind, story, mode=mode)
    toy.assert_identical(*weights)
    # The first gradient of b is of other weights.
    expected = reference.data_parallel(["a", *["ab"] * 4], toy.adam, mode == "dpu", ballast)
    toy.assert_close(weights[0], expected)


@pytest.mark.parametrize("overlap", [0, 2])
def test_awkward_parameters(runs, kind, overlap):
    sizes = {"filters": (5, 3, 7, 11), "transposed": (9, 4), "scalar": (), "empty": (0, 3)}

    def story(script):
        model = linear.Model("ab".index(script.name), sizes)
        model.transposed.data = model.transposed.data.t().contiguous().t()
        model.to(script.device, memory_format=torch.channels_last)
        assert not (model.filters.is_contiguous() or model.transposed.is_contiguous())
        optimizer = linear.sgd(model.parameters())
        zeroband_ext.sync()
        return {k: v.cpu() for k, v in linear.train(model, optimizer, script.name, STEPS).items()}

    weights = as_on_the_cpu(runs, kind, story, overlap=overlap)
    toy.assert_close(weights, linear.streamed(sizes, "ab", STEPS, PERIOD, overlap=overlap))


@pytest.mark.parametrize("overlap", [0, 2])
def test_two_replicas_on_a_host_match_the_reference(runs, kind, overlap):
    islands = runs.start(kind, ranks=2, overlap=overlap)
    story = from_own_seed(BALLAST[kind], layout=layouts.ddp)
    pending = [island.start(story) for island in islands]
    expected = expected_of(BALLAST[kind], overlap=overlap)
    for name, each in zip("ab", pending, strict=True):
        toy.assert_identical(*each.of_each_rank())
        expected.assert_weights_are(name, each.result())


def test_a_joiner_from_another_seed_matches_the_reference(runs, kind):
    def until(script, last):
        while script.status().round < last or script.steps % PERIOD:
            script.step(script.status().global_step)
        return script.weights()

    def until_joined(script):
        while "b (no steps)" not in script.last_round():
            until(script, script.status().round + 1)
            time.sleep(0.02)
        return script.status().round

    ballast = BALLAST[kind]
    a, b = runs.start(kind, names="a", min_islands=1)
    a.do(Script.join, ballast=ballast)
    a.do(until, 1)
    b.start(devices.init, kind)
    b.start(Script.join, seed=1, ballast=ballast)
    joined = a.do(until_joined)
    weights = together([a, b], until, joined + 2)
    toy.assert_identical(*weights)
    expected = reference.DiLoCo(toy.model(0, ballast), "ab")
    expected.train(["a"] * joined + ["ab"] * 2, PERIOD)
    expected.assert_anchor_is(weights[0])


def test_a_ddp_joiner_gets_the_weights_and_the_inner_state(runs, kind):
    def until(script, last):
        while script.status().round < last:
            script.step(script.status().global_step)
        return script.weights()

    def until_joined(script):
        while "b (no steps)" not in script.last_round():
            until(script, script.status().round + 1)
            time.sleep(0.1)
        return script.status().round

    a, b = runs.start(kind, names="a", mode="ddp", min_islands=1, log="debug")
    a.do(Script.build, inner=toy.adam)
    a.do(until, 2)
    b.start(devices.init, kind)
    b.start(Script.build, inner=toy.adam, seed=1)
    b.start(Script.step)
    joined = a.do(until_joined)
    weights = together([a, b], until, joined + 2)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.data_parallel(["a"] * joined + ["ab"] * 2), 1e-4)


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"overlap": 2}, checkpointing.Pickled(onto_the_device=True)),
        ({"overlap": 2}, checkpointing.Distributed()),
        ({"mode": "dpu"}, checkpointing.Pickled()),
    ],
)
def test_a_resume_with_a_round_in_flight_is_exact(runs, tmp_path, kind, settings, method):
    def save_and_go_on(script):
        script.join(inner=toy.adam, ballast=ballast)
        for _ in range(PERIOD):
            script.step()
        checkpointing.save(script, method, folder)
        return script.train(3)

    def resume(script):
        script.build(inner=toy.adam, seed=9, ballast=ballast)
        checkpointing.resume(script, method, folder, PERIOD)
        return script.train(3)

    ballast, folder = BALLAST[kind], tmp_path
    islands = runs.start(kind, **settings)
    never_stopped = together(islands, save_and_go_on)
    islands = runs.start(kind, **settings)
    toy.assert_identical(never_stopped, together(islands, resume))
    assert not any(island.warnings for island in islands)


def test_a_script_on_its_own_stream_with_fused_adam_matches_the_reference(runs, kind):
    def train(script):
        with torch.Stream(script.device):
            script.join(inner=toy.fused_adam, ballast=ballast)
            return script.train(STEPS)

    ballast = BALLAST[kind]
    weights = together(runs.start(kind, overlap=2), train)
    expected = reference.DiLoCo(toy.model(0, ballast), "ab", toy.adam)
    toy.assert_close(weights, list(expected.stream(STEPS, PERIOD, overlap=2).sent().values()), 1e-4)


def test_a_step_that_a_scaler_skips_stays_out_of_the_mean(runs, kind):
    def train(script):
        script.build(inner=toy.fused_adam)
        scaler = torch.amp.GradScaler(script.device.type, 2.0 ** (4 if script.name == "a" else 12))
        for step in range(4):
            x, y = script.batch(step)
            spoilt = torch.inf if (script.name, step) == ("b", 2) else 1
            scaler.scale(toy.loss(script.model(x), y) * spoilt).backward()
            scaler.step(script.optimizer)
            scaler.update()
            script.optimizer.zero_grad()
        return script.weights()

    weights = together(runs.start(kind, mode="ddp"), train)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.data_parallel(["ab", "ab", "a", "ab"]))


def test_a_fragment_comes_up_through_a_bounded_buffer(runs, kind):
    def most_in_a_step(script):
        script.join(ballast=ballast)
        most = 0
        for _ in range(PERIOD + 2):
            script.backward()
            before = torch.accelerator.memory_allocated()
            torch.accelerator.reset_peak_memory_stats()
            script.optimizer.step()
            most = max(most, torch.accelerator.max_memory_allocated() - before)
            script.optimizer.zero_grad()
        assert script.status().round == 1
        return most

    ballast, block = BALLAST[kind], devices.BLOCK_BYTES[kind]
    assert 4 * ballast > 2 * device.BLOCKS * block
    for most in together(runs.start(kind, overlap=2), most_in_a_step):
        assert block <= most <= (device.BLOCKS + 2) * block


@pytest.mark.parametrize("overlap", [0, 1])
def test_fragments_on_the_host_and_on_the_device_take_turns(runs, kind, overlap):
    def story(script):
        model = linear.Model(0, sizes)
        model.first = torch.nn.Parameter(model.first.detach().to(script.device))
        optimizer = linear.sgd(model.parameters())
        zeroband_ext.sync()
        return {k: v.cpu() for k, v in linear.train(model, optimizer, script.name, 16).items()}

    sizes = {"first": (BALLAST[kind],), "second": (BALLAST[kind] - 1,)}
    weights = together(runs.start(kind, fragments=2, overlap=overlap), story)
    parts = [{"first"}, {"second"}]
    toy.assert_close(weights, linear.streamed(sizes, "ab", 16, PERIOD, parts, overlap))


@pytest.mark.parametrize("overlap", [0, 2])
@pytest.mark.parametrize("lacking", ["events", "pinned memory"])
def test_a_plainer_device_blocks_and_says_so(cluster, lacking, overlap):
    def init(script):
        devices.init(script, STAND_IN)
        module = torch.get_device_module(script.device)
        if lacking == "events":
            del module.Event, torch.Stream.record_event
        else:
            module.cudart().cudaHostRegister = lambda *_: 1

    islands = [cluster.launch(name, 1, sync_every=PERIOD, overlap=overlap) for name in "ab"]
    together(islands, init)
    weights = together(islands, from_own_seed(BALLAST[STAND_IN]))
    expected = expected_of(BALLAST[STAND_IN], overlap=overlap)
    for island, own in zip(islands, weights, strict=True):
        expected.assert_weights_are(island.name, own, "fp32")
        [warning] = island.warnings
        assert ("has no events" if lacking == "events" else "cannot pin") in warning


def test_a_handlers_sync_cannot_land_a_round_whose_upload_is_beginning(runs):
    def story(script):
        def interrupted(*args):
            upload = original(*args)
            signal.raise_signal(signal.SIGUSR1)
            return upload

        original = device.Upload
        script.join(seed="ab".index(script.name), ballast=BALLAST[STAND_IN])
        script.train(PERIOD - 1)
        handler = signal.signal(signal.SIGUSR1, lambda *_: zeroband_ext.sync())
        with mock.patch.object(device, "Upload", interrupted):
            script.step()  # If the round is very quick, its upload begins in this step already.
            process_state.current.trainer.buffers.wait_until_previewed()
            script.step()
        signal.signal(signal.SIGUSR1, handler)
        return script.train(STEPS - PERIOD - 1)

    islands = runs.start(STAND_IN, overlap=2)
    expected = expected_of(BALLAST[STAND_IN], overlap=2)
    for island, own in zip(islands, together(islands, story), strict=True):
        expected.assert_weights_are(island.name, own, "fp32")
        assert "sync() does nothing in a signal handler" in island.warnings[0]


@pytest.mark.parametrize("mode", ["diloco", "ddp"])
@pytest.mark.parametrize("kind", devices.ACCELERATORS)
def test_an_export_reads_frozen_and_trained_weights_from_the_device(runs, tmp_path, kind, mode):
    def train(script):
        script.build()
        script.model.head.requires_grad_(False)
        for _ in range(devices.PERIOD):
            script.step()
        return os.environ["ZEROBAND_COORDINATOR"]

    islands = runs.start(kind, mode=mode)
    address = together(islands, train)[0]
    status, output = finish(command("export", address, "--out", tmp_path / "model"))
    assert status == 0 and "WARNING" not in output, output
    toy.assert_identical(load_file(tmp_path / "model"), islands[0].do(Script.weights))
