"""SIGTERM ends any wait, so that the script can save, and the others see a departure."""

import signal
import socket
import sys

import pytest
import torch
import torch.distributed as dist

import zeroband_ext
from tests.support import layouts, reference, toy
from tests.support.checkpointing import Distributed, Pickled, resume, save
from tests.support.cluster import RankError, command, eventually, finish, read_until, together
from tests.support.script import Script
from tests.support.story import check, start
from zeroband_ext._session import process_state


@pytest.fixture(autouse=True)
def no_other_way_out(cluster):
    cluster.settings["round_timeout"] = 600


def set_a_flag(script):
    script.warned = []
    signal.signal(signal.SIGTERM, lambda *_: script.warned.append(True))


def terminate(island, waiting_for):
    island.await_log(f"waiting for {waiting_for}")
    island.signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("ranks", "layout", "method"),
    [(1, layouts.plain, Pickled()), (2, layouts.fsdp2, Distributed())],
    ids=["plain", "sharded"],
)
def test_the_steps_of_a_round_that_was_cut_short_go_into_the_next(cluster, ranks, layout, method):
    a, b = islands = cluster.islands("ab", ranks)
    together(islands, Script.join, layout)
    together(islands, Script.rounds)
    b.start(set_a_flag)
    b.start(Script.rounds)
    terminate(b, "a to reach round 2")
    b.do(save, method, cluster.folder)
    assert b.do(lambda script: script.warned) == [True]
    a.await_log("b left")
    assert "lost" not in a.log and "SIGTERM" in b.warnings[0]
    a.do(save, method, cluster.folder)
    cluster.kill_all()

    a, b = islands = cluster.islands("ab", ranks)
    together(islands, Script.build, layout, seed=3)
    together(islands, resume, method, cluster.folder, 0)
    together(islands, Script.sync)
    b.start(Script.step, 6)
    weights = a.do(Script.rounds)
    expected = reference.DiLoCo(toy.model(), "ab")
    expected.train(["ab"])
    for name, step in (*(("a", n) for n in range(3, 6)), *(("b", n) for n in range(3, 7))):
        expected.step(name, step)
    expected.round({"a": 3, "b": 4})
    expected.assert_anchor_is(weights)


@pytest.mark.parametrize(
    "settings", [{"mode": "ddp"}, {"mode": "dpu"}, {"sync_every": 4, "overlap": 2, "fragments": 1}]
)
def test_in_each_mode_the_checkpoint_resumes(cluster, settings):
    cluster.settings |= settings
    a, b = islands = cluster.islands("ab")
    together(islands, Script.build, inner=toy.adam)
    shared = together(islands, Script.train, 6)[0]
    a.start(set_a_flag)
    stepping = a.start(Script.train, 5)
    terminate(a, "b to reach")
    own = stepping.result()
    if settings.get("mode") == "ddp":
        toy.assert_identical(own, shared)
    a.do(save, Pickled(), cluster.folder)
    b.do(Script.step)  # It goes on alone.
    cluster.kill_all()

    islands = cluster.islands("ac")
    together(islands, Script.build, inner=toy.adam, seed=3)
    islands[0].do(resume, Pickled(), cluster.folder, 11)
    together(islands, Script.sync)

    def train_on(script):
        while script.status().round < 12:
            script.step()
        script.sync()
        return script.weights()

    toy.assert_identical(*together(islands, train_on))
    assert "resumed at round" in islands[0].log and not islands[0].warnings


@pytest.mark.parametrize("mode", ["diloco", "ddp"])
def test_a_wait_for_the_run_to_start_ends(cluster, mode):
    a = cluster.launch("a", mode=mode)
    a.start(set_a_flag)
    a.start(Script.init)
    a.start(Script.build)
    stepping = a.start(Script.train, 4)
    terminate(a, "more islands")
    stepping.result()
    a.do(save, Pickled(), cluster.folder)
    a.do(Script.leave)
    toy.assert_identical(torch.load(cluster.folder / "a")["model"], stepping.result())


def test_a_signal_from_before_the_wait_ends_it_too(cluster):
    a = cluster.island("a")
    a.do(set_a_flag)
    a.do(Script.build)

    def is_heard(_):
        signal.raise_signal(signal.SIGTERM)
        return process_state.current.session.terminating

    eventually(lambda: a.do(is_heard), "the signal")
    a.do(Script.step)
    assert "SIGTERM" in a.warnings[0]


def test_a_wait_for_the_coordinator_ends(cluster):
    a = cluster.launch("a", advertise="none")
    a.start(set_a_flag)
    starting = a.start(Script.init)
    terminate(a, "")
    with pytest.raises(RankError, match="SIGTERM came before the island had found its run"):
        starting.result()


def test_a_call_on_the_global_group_ends_with_the_islands_own_values(cluster, torch_layer):
    def total(script):
        dist.all_reduce(value := torch.ones(1), group=zeroband_ext.global_group())
        return value.item()

    a, _ = islands = cluster.islands("ab")
    a.start(set_a_flag)
    assert together(islands, total) == [2, 2]
    summing = a.start(total)
    terminate(a, "b to reach the call")
    assert summing.result() == 1


@pytest.mark.parametrize("victim", "ab", ids=["host", "member"])
def test_with_no_handler_the_process_still_dies_but_says_goodbye(cluster, victim):
    islands = {island.name: island for island in start(cluster, "ab", 2)}
    leaving = islands.pop(victim)
    leaving.signal(signal.SIGTERM)
    for process in leaving.processes:
        process.join(30)
        assert process.exitcode == -signal.SIGTERM
    (other,) = islands.values()
    other.do(Script.rounds)
    other.await_log(f"{victim} left")
    assert "lost" not in other.log


def test_a_handler_that_exits_does_so_from_within_a_wait(cluster):
    a, b = start(cluster, "ab")
    b.start(lambda _: signal.signal(signal.SIGTERM, lambda *_: sys.exit(3)) and None)
    waiting = b.start(Script.rounds)
    terminate(b, "a to reach round 2")
    with pytest.raises(RankError, match="SystemExit: 3"):
        waiting.result()
    b.do(Script.leave)
    a.await_log("b left")


def test_a_rank_with_a_handler_saves_though_the_others_die_of_the_signal(cluster):
    a, b = islands = cluster.islands("ab", 2)
    together(islands, Script.join, layouts.ddp)
    together(islands, Script.rounds)
    b.do(lambda script: set_a_flag(script) if script.rank == 0 else None)

    def train_and_save(script):
        for _ in range(3):
            script.step()
        return script.optimizer.state_dict()["state"][0]["zeroband_anchor"]

    saving = b.start(train_and_save)
    terminate(b, "a to reach round 2")
    toy.assert_identical(saving.of_each_rank([0])[0], a.do(Script.weights)["first.norm.weight"])


def test_a_handler_that_calls_sync_within_a_wait_does_not_hold_the_round_twice(cluster):
    def sync(*_):
        print("in the handler", flush=True)
        zeroband_ext.sync()

    a, b = islands = start(cluster, "ab")
    b.start(lambda _: signal.signal(signal.SIGUSR1, sync) and None)
    b.start(Script.rounds)
    b.await_log("waiting for a to reach round 2")
    b.signal(signal.SIGUSR1)
    b.await_log("in the handler")
    a.do(Script.rounds)
    together(islands, Script.rounds)
    check(islands, ["ab"] * 3)
    assert "sync() does nothing in a signal handler" in b.warnings[0]


SAVES_WHEN_TOLD = """
import pathlib, signal, sys, time
folder, warned = pathlib.Path(sys.argv[1]), []
signal.signal(signal.SIGTERM, lambda *_: warned.append(True))
print("ready", flush=True)
while not warned:
    time.sleep(0.01)
print("saving", flush=True)
while not (folder / "go").exists():
    time.sleep(0.01)
time.sleep(1)
(folder / "saved").touch()
"""


@pytest.mark.launching
def test_a_second_sigterm_does_not_make_zeroband_run_kill_a_script_that_saves(tmp_path):
    (script := tmp_path / "job.py").write_text(SAVES_WHEN_TOLD)
    process = command("run", "--islands", 1, script, tmp_path)
    for line in ("ready", "saving"):
        read_until(process, line)
        process.terminate()
    (tmp_path / "go").touch()
    assert finish(process)[0] == 128 + signal.SIGTERM and (tmp_path / "saved").exists()


def test_an_island_that_is_not_kept_waiting_stays_in_the_run(cluster):
    (a,) = start(cluster, "a")
    a.do(set_a_flag)
    a.do(Script.rounds)
    a.signal(signal.SIGTERM)
    eventually(lambda: a.do(lambda _: process_state.current.session.terminating), "the signal")
    a.do(Script.rounds, 2)
    assert sorted(a.contributors()) == [1, 2, 3, 4] and not a.warnings


def test_the_wait_for_dns_ends(cluster):
    def break_dns(_):
        def fail(*_, **__):
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

        socket.getaddrinfo = fail

    a = cluster.launch("a", coordinator="localhost:29700")
    a.do(set_a_flag)
    a.do(break_dns)
    pending = a.start(Script.init)
    a.await_log("does not resolve")
    a.signal(signal.SIGTERM)
    with pytest.raises(RankError, match="SIGTERM has ended the wait"):
        pending.result()
    assert a.do(lambda script: script.warned) == [True]
