"""`zeroband stop`"""

import signal
import time

import pytest
import torch
from safetensors.torch import load_file

import zeroband_ext
from tests.support import layouts, reference, toy
from tests.support.cluster import eventually, finish, read_until, together
from tests.support.commands import events, fails, succeeds, survey, train_until_stopped
from tests.support.script import Script

TUNED = {"codec": None, "sync_every": None}
RUNS = {
    "fixed": {},
    "fragments in flight": {"sync_every": 9, "fragments": 3, "overlap": 2, "codec": "int4"},
    "tuned": TUNED,
    "at their own pace": {"tune": "auto", "sync_every": "300ms", "codec": None},
    "ddp": {"mode": "ddp", "sync_every": None},
    "dpu": {"mode": "dpu", "sync_every": None},
}


def training(cluster, names="ab", ranks=1, layout=layouts.plain, pauses=(0.01, 0.03), **settings):
    cluster.settings |= {"token": "secret", "heartbeat_timeout": 2, **settings}
    islands = cluster.islands(names, ranks)
    together(islands, Script.build, layout, toy.adam)
    pending = [each.start(train_until_stopped, pauses[i % 2]) for i, each in enumerate(islands)]
    eventually(lambda: survey(cluster)["round"] > 0, "a round")
    return islands, pending


def assert_stopped_with(file, islands, pending):
    assert {code for each in pending for code in each.of_each_rank()} == {0}
    toy.assert_identical(load_file(file), *together(islands, Script.weights))


@pytest.mark.waiting
@pytest.mark.parametrize("kind", RUNS)
def test_the_file_is_every_islands_weights(cluster, tmp_path, kind):
    islands, pending = training(cluster, "ab", 2, layouts.fsdp2, **RUNS[kind])
    assert "the run has stopped" in succeeds(cluster, "stop", "--out", tmp_path / "model")
    assert_stopped_with(tmp_path / "model", islands, pending)
    together(islands, lambda _: zeroband_ext.sync())  # As in a `finally` block.
    together(islands, Script.leave)
    for island in islands:
        assert "has stopped the run" in island.log and not island.warnings


def test_the_last_round_has_every_step(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "default-model.safetensors").write_text("an earlier run's")
    islands = cluster.islands("ab", overlap=2)
    together(islands, Script.join)
    stop = cluster.command("stop")
    eventually(lambda: events(cluster, "stop"), "the order")
    pending = [island.start(train_until_stopped) for island in islands]
    status, output = finish(stop)
    assert status == 0 and "wrote default-model-2.safetensors: 14 tensors" in output, output
    assert_stopped_with(tmp_path / "default-model-2.safetensors", islands, pending)
    expected = reference.DiLoCo(toy.model(), "ab").stream(5, period=3, overlap=2)
    expected.round({"a": 2, "b": 2})
    expected.assert_anchor_is(load_file(tmp_path / "default-model-2.safetensors"))
    assert (tmp_path / "default-model.safetensors").read_text() == "an earlier run's"


def test_a_run_that_ends_meanwhile_is_exported(cluster, tmp_path):
    def finish_and_leave(script):
        for step in range(3):
            script.step(step)
        weights = script.weights()
        script.leave()
        return weights

    islands = cluster.islands("ab", total_steps=3)
    together(islands, Script.join)
    stop = cluster.command("stop", "--out", tmp_path / "model")
    eventually(lambda: events(cluster, "stop"), "the order")
    weights = together(islands, finish_and_leave)
    status, output = finish(stop)
    assert status == 0 and "has reached its own end" in output, output
    toy.assert_identical(load_file(tmp_path / "model"), *weights)


def test_bad_input_stops_nothing(cluster, tmp_path):
    training(cluster)
    assert "there is no folder" in fails(cluster, "stop", "--out", tmp_path / "none/model")
    assert "is a folder" in fails(cluster, "stop", "--out", tmp_path)
    assert "token" in fails(cluster, "stop", "--out", tmp_path / "model", token="another")
    assert "ADDRESS is 'out/model'" in fails(cluster, "stop", "out/model")
    assert not events(cluster, "stop")


def test_a_run_that_has_not_begun_is_not_stopped(cluster, tmp_path):
    cluster.islands("a", min_islands=2)
    assert "has not begun to train" in fails(cluster, "stop", "--out", tmp_path / "model")


def trains_on(cluster):
    first = survey(cluster)["round"]
    eventually(lambda: survey(cluster)["round"] > first + 3, "the run to go on")


@pytest.mark.waiting
@pytest.mark.parametrize("kind", ["fragments in flight", "at their own pace", "dpu"])
def test_a_failed_export_leaves_the_run_training(cluster, tmp_path, kind):
    islands, pending = training(cluster, **RUNS[kind])
    (folder := tmp_path / "out").mkdir()
    output = fails(cluster, "stop", "--out", folder / "model", largest_file=100)
    assert "File too large" in output and "has not been stopped" in output
    assert not list(folder.iterdir())
    trains_on(cluster)
    succeeds(cluster, "stop", "--out", folder / "model")
    assert_stopped_with(folder / "model", islands, pending)


@pytest.mark.waiting
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_trains_on_when_the_command_dies(cluster, tmp_path, number):
    cluster.settings["heartbeat_timeout"] = 1
    islands = cluster.islands("ab")
    together(islands, Script.join)
    stop = cluster.command("stop", "--out", tmp_path / "model")
    eventually(lambda: events(cluster, "stop"), "the order")
    stop.send_signal(number)
    for island in islands:
        island.start(train_until_stopped)
    eventually(lambda: "training goes on" in events(cluster, "stop")[-1]["text"], "its withdrawal")
    trains_on(cluster)


@pytest.mark.waiting
def test_a_stop_outlives_its_coordinator(cluster, tmp_path):
    cluster.settings["heartbeat_timeout"] = 2
    a, *others = islands = cluster.islands("abc", sync_every=6, fragments=2)
    together(islands, Script.join)
    stop = cluster.command("stop", "--out", tmp_path / "model")
    others[-1].await_log("is stopping the run")
    a.kill()
    pending = [island.start(train_until_stopped) for island in others]
    assert finish(stop)[0] == 0
    assert_stopped_with(tmp_path / "model", others, pending)


@pytest.mark.waiting
def test_the_stop_waits_for_an_island_that_is_away_and_ends_one_that_starts(cluster, tmp_path):
    back = tmp_path / "back"

    def evaluate(script):
        while script.status().global_step > 40 and not back.exists():
            time.sleep(0.05)

    cluster.settings |= TUNED
    a, b = islands = cluster.islands("ab")
    together(islands, Script.join)
    pending = [a.start(train_until_stopped), b.start(train_until_stopped, after_step=evaluate)]
    a.await_log("b is late")
    [starting] = cluster.islands("c", min_islands=2)
    stop = cluster.command("stop", "--out", tmp_path / "model")
    read_until(stop, "the run waits for b")
    back.touch()
    assert finish(stop)[0] == 0
    assert_stopped_with(tmp_path / "model", islands, pending)
    starting.do(Script.build)
    assert starting.do(train_until_stopped) == 0


@pytest.mark.waiting
def test_a_stopped_run_resumes_under_the_same_coordinator(cluster, tmp_path):
    def save(script):
        state = script.model.state_dict(), script.optimizer.state_dict()
        torch.save(state, tmp_path / script.name)

    def resume(script):
        script.build(inner=toy.adam)
        model, optimizer = torch.load(tmp_path / script.name)
        script.model.load_state_dict(model)
        script.optimizer.load_state_dict(optimizer)
        zeroband_ext.sync()

    cluster.coordinator(token="secret")
    islands, pending = training(cluster)
    succeeds(cluster, "stop", "--out", tmp_path / "model")
    assert_stopped_with(tmp_path / "model", islands, pending)
    together(islands, save)
    cluster.kill_all()
    islands = cluster.islands("ab")
    together(islands, resume)
    toy.assert_identical(load_file(tmp_path / "model"), islands[0].do(Script.weights))
    toy.assert_identical(*together(islands, Script.rounds, 3))


SCRIPT = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(20000):
    model(torch.randn(2, 4)).square().sum().backward()
    try:
        optimizer.step()
    except Exception:
        print("caught")
    time.sleep(0.005)
raise SystemExit(3)
"""


@pytest.mark.launching
def test_scripts_under_torchrun_end_with_status_0(cluster, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    cluster.settings = {}
    run = cluster.command("run", "--nproc-per-island", 2, tmp_path / "train.py")
    address = read_until(run, r"zeroband status (\S+)")[1]
    read_until(run, "round 1 at step")
    succeeds(cluster, "stop", address, "--out", tmp_path / "model")
    status, output = finish(run)
    assert status == 0 and not any(w in output for w in ("caught", "Traceback", "WARNING")), output
    torch.nn.Linear(4, 4).load_state_dict(load_file(tmp_path / "model"))
