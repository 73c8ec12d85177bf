"""Real processes die, freeze, return and join. Survivors stay identical and match the reference."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script
from tests.support.story import BALLAST, HEARTBEAT, check, start
from zeroband_ext._session import process_state

both_codecs = pytest.mark.parametrize("codec", ["int8", "fp32"])


@pytest.fixture(autouse=True)
def codec_of_the_run(cluster, codec):
    cluster.settings["codec"] = codec


@pytest.fixture
def codec():
    """The product's default. Tests that also run in fp32 are then checked to rounding."""
    return "int8"


def begin_round(island, until_fraction=0):
    """Returns once the island is in the next round, and holds that much of its result."""

    def watch(script):
        step = script.steps + 3

        def mark():
            status = process_state.current.session.status
            eventually(lambda: (b := status())["busy"] and b["fraction"] >= until_fraction, "it")
            print(f"in round at {step}", flush=True)

        threading.Thread(target=mark, daemon=True).start()
        return step

    step = island.do(watch)
    pending = island.start(Script.rounds)
    return pending, lambda: island.await_log(f"in round at {step}")


def enter_round(island):
    pending, entered = begin_round(island)
    entered()
    return pending


@pytest.mark.parametrize(
    ("fault", "codec"),
    [(signal.SIGKILL, "int8"), (signal.SIGKILL, "fp32"), (signal.SIGSTOP, "int8")],
)
@pytest.mark.parametrize("victim", ["b", "a"], ids=["member", "host"])
@pytest.mark.parametrize("phase", ["training", "awaited", "transfer"])
def test_an_island_is_lost_before_its_vote(cluster, phase, victim, fault):
    islands = dict(zip("abc", start(cluster, "abc"), strict=True))
    lost = islands.pop(victim)
    early, late = survivors = list(islands.values())
    if phase != "training":
        enter_round(early)
    if phase == "transfer":  # Its chunks cannot all be summed until the late island comes.
        enter_round(lost)
    lost.signal(fault)
    together(survivors, Script.rounds_until, 3)
    check(survivors, ["abc", *["".join(islands)] * 2])
    assert late.do(Script.status).islands == list(islands)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_an_island_is_lost_between_its_vote_and_the_commit(cluster, fault):
    coordinator = cluster.coordinator()
    a, b, c = islands = start(cluster, "abc", heartbeat_timeout=4)
    coordinator.send_signal(signal.SIGSTOP)
    for _, has_the_result in [begin_round(island, until_fraction=1) for island in islands]:
        has_the_result()
    c.signal(fault)
    coordinator.send_signal(signal.SIGCONT)
    together([a, b], Script.rounds_until, 3)
    assert check([a, b])[1:] in (["abc", "ab"], ["ab", "ab"])


@pytest.mark.heavy
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_takes_its_island_with_it(cluster, rank, fault):
    a, b, c = start(cluster, "abc", 2, layouts.fsdp2)
    enter_round(c)
    c.signal(fault, rank)
    together([a, b], Script.rounds, 2)
    check([a, b], ["abc", "ab", "ab"])
    if fault == signal.SIGKILL:
        with pytest.raises(RankError, match=f"rank {rank} of this island has exited"):
            c.queue[-1].of_each_rank([1 - rank])


def test_three_of_four_die_at_once(cluster):
    *others, d = start(cluster, "abcd")
    enter_round(d)
    for island in others:
        island.signal(signal.SIGKILL)
    d.do(Script.rounds)
    check([d], ["abcd", "d", "d"])


def test_the_coordinator_dies_with_an_island_that_only_dials_out(cluster):
    """Nobody can probe for c, and to wait for its heartbeats would outlast this test."""
    cluster.settings |= {"heartbeat_timeout": 600, "min_islands": 3}
    a = cluster.island("a")
    a.do(Script.status)
    b, c = cluster.island("b"), cluster.island("c", advertise="none")
    together([a, b, c], Script.join, ballast=BALLAST)
    together([a, b, c], Script.rounds)
    c.signal(signal.SIGSTOP)  # So that it cannot reach b after a has died.
    a.kill()
    c.kill()
    b.do(Script.rounds)
    check([b], ["abc", "b"])


def test_each_host_in_turn_leaves(cluster):
    islands = start(cluster, "abcd")
    while len(islands) > 1:
        islands.pop(0).do(Script.leave)
        together(islands, Script.rounds)
    check(islands, ["abcd", "bcd", "cd", "d"])


def test_a_standalone_coordinator_dies_and_returns(cluster):
    coordinator = cluster.coordinator()
    islands = start(cluster, "ab")
    coordinator.kill()
    together(islands, Script.rounds)
    cluster.coordinator()
    host = lambda _: process_state.current.session.view()["coordinator"]["standalone"]  # noqa: E731
    eventually(lambda: all(together(islands, host)), "the islands to return")
    together(islands, Script.rounds)
    check(islands, ["ab"] * 3)


@pytest.mark.parametrize(("ranks", "layout"), [(3, layouts.fsdp2), (2, layouts.ddp)])
@both_codecs
def test_a_newcomer_joins_while_the_run_trains(cluster, ranks, layout):
    a, b = run = start(cluster, "ab")
    c = cluster.island("c", ranks)
    joining = c.start(Script.join, layout, seed=5, ballast=BALLAST)
    rounds = [island.start(Script.until_joined_by, "c") for island in run]
    joining.result()
    together([a, b, c], Script.rounds_until, max(each.result() for each in rounds) + 2)
    assert check([a, b, c])[-2:] == ["abc", "abc"]
    assert "global_step lets it catch up" in c.log
    assert len({each.island_index for each in together([a, b, c], Script.status)}) == 3


@both_codecs
def test_a_frozen_island_thaws_and_rejoins(cluster):
    a, b, c = islands = start(cluster, "abc")
    stale = enter_round(c)
    c.signal(signal.SIGSTOP)
    together([a, b], Script.rounds, 2)
    c.signal(signal.SIGCONT)
    rejoined = together([a, b], Script.until_joined_by, "c")[0]
    stale.result()
    together(islands, Script.rounds_until, rejoined + 1)
    assert check(islands) == ["abc", *["ab"] * (rejoined - 1), "abc"]
    assert "fallen out of step" in c.log


def test_a_restart_under_the_old_name_leaves_no_ghost(cluster):
    a, b = start(cluster, "ab")
    index = b.do(Script.status).island_index
    b.signal(signal.SIGSTOP)
    again = cluster.island("b")
    again.start(Script.join, ballast=BALLAST)
    together([a, again], Script.rounds_until, a.do(Script.until_joined_by, "b") + 1)
    assert check([a, again])[-1] == "ab"
    assert a.do(Script.status).islands == ["a", "b"]
    assert again.do(Script.status).island_index == index


def test_the_first_host_restarts_and_finds_the_run(cluster):
    a, b = start(cluster, "ab")
    a.kill()
    b.do(Script.rounds)
    again = cluster.island("a")
    again.start(Script.join, seed=3, ballast=BALLAST)
    together([b, again], Script.rounds_until, b.do(Script.until_joined_by, "a") + 1)
    assert check([b, again])[-1] == "ab"


def test_a_second_live_island_of_one_name_is_refused(cluster):
    islands = start(cluster, "ab")
    with pytest.raises(RankError, match="a live island already has the name b"):
        cluster.launch("b").do(Script.init)
    together(islands, Script.rounds)
    check(islands, ["ab"] * 2)


def test_islands_that_start_at_once_form_one_run(cluster):
    islands = [cluster.island(name) for name in "abcd"]

    def train(script):
        script.join(ballast=BALLAST)
        while sorted(script.last_round()) != list("abcd"):
            script.rounds()
            time.sleep(0.02)
        return script.status().round, script.weights()

    results = together(islands, train)
    assert len({number for number, _ in results}) == 1
    toy.assert_identical(*(weights for _, weights in results))


@pytest.mark.waiting
def test_a_late_island_trips_no_watchdog_and_is_not_called_dead(cluster):
    islands = [cluster.launch(name, 2, heartbeat_timeout=1) for name in "ab"]
    together(islands, Script.init, timeout=timedelta(seconds=5))
    together(islands, Script.join, layouts.fsdp2, ballast=BALLAST)
    islands[1].start(lambda _: sum(range(10**7)) and time.sleep(20))
    together(islands, Script.rounds)
    check(islands, ["ab"])
    assert "waiting for b to reach round 1" in islands[0].log


def test_an_island_later_than_the_round_timeout_is_left_behind(cluster):
    a, b = cluster.islands("ab", round_timeout=3)
    together([a, b], Script.join, ballast=BALLAST)
    a.do(Script.rounds, 2)
    assert "b is later than ZEROBAND_ROUND_TIMEOUT" in a.await_log("b is later.*")[0]
    b.start(Script.rounds)
    together([a, b], Script.rounds_until, a.do(Script.until_joined_by, "b") + 1)
    assert check([a, b])[-2:] == ["a", "ab"]


def test_islands_stop_at_different_steps(cluster):
    a, b = islands = cluster.islands("ab", sync_every=10)
    together(islands, Script.build)
    a.start(Script.train, 95), b.start(Script.train, 103)
    together(islands, Script.leave)
    assert "the last 5 steps were never shared" in a.log and "ZEROBAND_TOTAL_STEPS" in a.log
    assert "the last 3 steps were never shared" in b.log


def test_a_run_with_no_round_warns(cluster):
    islands = cluster.islands("ab")
    for seed, island in enumerate(islands):
        island.start(Script.build, seed=seed, ballast=BALLAST)
        island.start(Script.step)
    together(islands, Script.leave)
    assert all("no round was held" in island.log for island in islands)


def test_ctrl_c_ends_a_wait(cluster):
    a, _ = start(cluster, "ab")
    waiting = enter_round(a)
    a.signal(signal.SIGINT)
    with pytest.raises(RankError, match="KeyboardInterrupt"):
        waiting.result()
    a.do(Script.leave)


def test_a_forked_child_does_not_hide_its_parents_death(cluster):
    def fork(script):
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        return child

    a, b = start(cluster, "ab", heartbeat_timeout=300, round_timeout=300)
    child = b.do(fork)
    try:
        b.signal(signal.SIGKILL)
        a.do(Script.rounds)
    finally:
        os.kill(child, signal.SIGKILL)
    check([a], ["ab", "a"])


def _spoil(script, factor):
    script.step(script.status().global_step)
    script.step(script.status().global_step)
    script.backward(script.status().global_step)
    script.model.head.weight.grad *= factor
    script.optimizer.step()
    script.optimizer.zero_grad()


@both_codecs
def test_a_non_finite_update_is_left_out_and_a_repeated_one_stops_its_island(cluster):
    a, b = islands = start(cluster, "ab")
    b.start(_spoil, torch.nan)
    a.do(Script.rounds)
    together(islands, Script.rounds)
    check(islands, ["ab", "a", "ab"])
    a.await_log("b sent a non-finite update")
    training = a.start(Script.rounds, 4)
    with pytest.raises(RankError, match="non-finite update in 3 rounds"):
        b.do(lambda script: [_spoil(script, torch.inf) for _ in range(3)])
    training.result()
    check([a], ["ab", "a", "ab", *"aaaa"])


@both_codecs
def test_an_outlier_is_clipped_and_named(cluster, codec):
    a, b, c = islands = start(cluster, "abc")
    c.start(_spoil, 1e8)
    together([a, b], Script.rounds)
    weights = together(islands, Script.weights)
    toy.assert_identical(*weights)
    expected = reference.DiLoCo(toy.model(0, BALLAST), "abc")
    expected.train(["abc"])
    for step in (3, 4, 5):
        for name in "ab":
            expected.step(name, step)
        if step < 5:
            expected.step("c", step)
    x, y = toy.batch("c", 5)
    toy.loss(expected.models["c"](x), y).backward()
    expected.models["c"].head.weight.grad *= 1e8
    expected.inner["c"].step()
    anchor, sent = toy.weights_of(expected.anchor), expected.sent()
    norms = {
        name: torch.cat([(anchor[k] - v).flatten() for k, v in own.items()]).double().norm().item()
        for name, own in sent.items()
    }
    scale = max(norms["a"], norms["b"]) / norms["c"]
    clipped = {k: anchor[k] - scale * (anchor[k] - v) for k, v in sent["c"].items()}
    expected.round(dict.fromkeys("abc", 3), {**sent, "c": clipped})
    expected.assert_anchor_is(weights[0], codec)
    a.await_log("c sent an update .* clipped")


@pytest.mark.parametrize(
    ("names", "victim", "ranks", "layout", "array", "codec"),
    [
        ("abc", "c", 1, layouts.fsdp2, "_momentum", "int8"),
        ("abc", "a", 1, layouts.fsdp2, "_anchor", "fp32"),
        ("abc", "b", 2, layouts.fsdp2, "_anchor", "fp32"),
        ("ab", "b", 1, layouts.fsdp2, "_anchor", "fp32"),
        ("ab", "a", 1, layouts.plain, "_anchor", "fp32"),
        ("ab", "a", 2, layouts.ddp, "_momentum", "fp32"),
    ],
    ids=["newest", "longest-serving", "shard", "newer-of-two", "older-of-two", "replica"],
)
def test_corrupt_outer_state_is_repaired_and_reported(cluster, names, victim, ranks, layout, array):
    def corrupt(script):
        """The value is in the first chunk, which among replicas is rank 0's to send."""
        if script.rank == ranks - 1:
            getattr(process_state.current.trainer, array)[1000] += 0.5

    cluster.settings["heartbeat_timeout"] = HEARTBEAT
    islands = {
        name: cluster.islands(name, ranks if name == victim else 1, min_islands=len(names))[0]
        for name in names
    }
    for name, island in islands.items():
        island.start(Script.join, layout if name == victim else layouts.plain, ballast=BALLAST)
    together(islands.values(), Script.rounds)
    spoilt = islands.pop(victim)
    sound = list(islands.values())
    spoilt.do(corrupt)
    spoilt.start(Script.rounds)
    repaired = together(sound, Script.until_joined_by, victim)[0]
    together([*sound, spoilt], Script.rounds_until, repaired + 1)
    check([*sound, spoilt], [names, *["".join(islands)] * (repaired - 1), names])
    sound[0].await_log(f"the digest of {victim} differs")


def test_a_round_in_flight_survives_a_death_and_a_join(cluster):
    cluster.settings |= {"sync_every": 6, "fragments": 2, "overlap": 2}
    a, b, c = islands = cluster.islands("abc")
    together(islands, Script.join, ballast=BALLAST)
    together([a, b], Script.train, 4)
    c.kill()
    d = cluster.island("d", 2)
    d.start(Script.join, layouts.fsdp2, seed=1, ballast=BALLAST)
    last = together([a, b], Script.until_joined_by, "d")[0] + 3

    def finish(script):
        while script.status().round < last:
            script.step()
        script.sync()
        return script.weights()

    toy.assert_identical(*together([a, b, d], finish))
    assert sorted(a.contributors()[1]) == ["a", "b"]
    assert sorted(a.contributors()[last]) == ["a", "b", "d"]


def test_islands_may_have_different_heartbeat_timeouts(cluster):
    islands = [cluster.island(n, heartbeat_timeout=t) for n, t in (("a", 120), ("b", 2))]
    together(islands, Script.join, ballast=BALLAST)
    together(islands, Script.rounds)

    def connections(_):
        return {os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.exists()}

    before = islands[1].do(connections)
    time.sleep(3)
    assert before <= islands[1].do(connections)
