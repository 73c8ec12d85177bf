"""Runs that tune themselves: the outer rule, changing plans, and islands that do not keep pace."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroband_ext
from tests.support import layouts, replay, toy
from tests.support.cluster import eventually, together
from tests.support.script import Script
from tests.support.sites import Sites

# The tuner has all but the period, which keeps tests short, and the codec, which keeps them exact.
TUNED = {"tune": "auto", "sync_every": 6, "codec": "fp32", "log": "debug"}


def train_until(script, path, seconds=0.01):
    """Until the file is there, or the run has ended. The ranks stop at one step."""
    while not script.agree(path.exists() or script.status().finished):
        time.sleep(seconds)
        script.step()


def share(script):
    script.sync()
    return script.weights()


def normalised(model):
    return nn.Sequential(nn.BatchNorm1d(2), model), layouts.WHOLE_BATCH


def distance(ours, theirs):
    return sum(float((ours[key] - theirs[key]).square().sum()) for key in ours) ** 0.5


def rounds_with(island, names):
    return sum(sorted(each) == [*names] for each in island.contributors().values())


def assert_replays(islands, weights, ballast=0):
    expected, gains = replay.final_anchor({each.name: each.log for each in islands}, ballast)
    toy.assert_identical(*weights)
    torch.testing.assert_close(weights[0], expected, rtol=1e-4, atol=1e-4)
    return gains


def pause_and_return(islands, stop):
    """The last island stands still until the others have held rounds without it."""
    *others, last = islands
    names = [each.name for each in islands]
    for island in others:
        island.start(train_until, stop)
    last.do(Script.train, 8)
    eventually(lambda: rounds_with(others[0], names[:-1]) >= 2, "rounds without the last island")
    before = rounds_with(others[0], names)
    last.start(train_until, stop)
    eventually(lambda: rounds_with(others[0], names) >= before + 3, "its steps to count again")
    stop.touch()


def test_with_no_settings_momentum_follows_the_islands_agreement(cluster):
    cluster.settings |= {"codec": None, "sync_every": None, "log": "debug"}
    islands = cluster.islands("ab")
    together(islands, Script.join)
    plan = islands[0].do(Script.status).plan
    assert (plan["tune"], plan["sync_every"], plan["codec"]) == ("auto", 30, "int8")
    together(islands, Script.train, 210)
    weights = together(islands, share)
    toy.assert_identical(*weights)
    expected, gains = replay.final_anchor({each.name: each.log for each in islands})
    toy.assert_close(weights[0], expected, 0.02)  # The replay has no codec.
    lines = [each for each in replay.rounds_in(islands[0].log).values() if each["round"] in gains]
    for line, step in zip(lines, [0, *(each["step"] for each in lines)], strict=False):
        most = min(0.9, step / (step + 10 * line["period"]))
        rule = min(most, 1 - 1 / (1.4 * min(gains[line["round"]], 2)))
        assert (line["lr"], line["momentum"]) == (1, pytest.approx(rule, abs=0.02))
    assert max(each["momentum"] for each in lines) > 0.25


def test_a_sync_just_after_an_overlapped_round_begins_leaves_one_model(cluster):
    cluster.settings |= {**TUNED, "overlap": 2, "fragments": 1}
    islands = cluster.islands("ab")
    together(islands, Script.join)
    for _ in range(3):
        together(islands, Script.train, 6)
        toy.assert_identical(*together(islands, share))


def test_an_island_that_pauses_holds_nobody_up_and_loses_nothing(cluster, tmp_path):
    cluster.settings |= {**TUNED, "min_islands": 3}
    a, b, c = islands = [
        cluster.island(name, ranks) for name, ranks in zip("abc", (1, 2, 2), strict=True)
    ]
    for island, layout in zip(islands, (layouts.plain, layouts.fsdp2, layouts.ddp), strict=True):
        island.start(Script.join, layout)
    pause_and_return(islands, tmp_path / "stop")
    assert_replays(islands, together(islands, share))
    assert not any("ROUND_TIMEOUT" in each.log for each in islands)
    assert "c is late" in a.log and "has caught up" in c.log
    assert not any("are lost" in each.log for each in islands)
    lines = list(replay.rounds_in(c.log).values())
    back = next(i for i, line in enumerate(lines) if line["effect"] == "rebase")
    stale = next(line for line in lines[back:] if line["weights"]["c"])
    assert stale["weights"]["c"] < 6 <= stale["began"] - lines[back - 1]["began"]
    plan = b.do(Script.status).plan
    assert plan["own_pace"] and plan["sync_every"] == 6 and plan["reason"] in a.log


@pytest.mark.parametrize("total", [120, None], ids=["the end", "sync"])
def test_steps_from_long_ago_do_not_undo_the_last_round(cluster, total):
    def train_and_share(script, steps):
        script.train(steps)
        return share(script)

    cluster.settings |= {**TUNED, "total_steps": total}
    a, b = islands = cluster.islands("ab")
    together(islands, Script.join)
    first = b.do(Script.weights)
    stale = distance(b.do(Script.train, 5), first)
    a.do(Script.train, 119)
    last = a.start(train_and_share, 1)
    a.await_log("waiting for b to catch up")
    final = b.do(train_and_share, 1)
    assert_replays(islands, [last.result(), final])
    alone, _ = replay.final_anchor({"a": a.log[: a.log.index("a (no steps), b (no steps)")]})
    assert 0 < distance(final, alone) < 0.1 * stale


@pytest.mark.parametrize("thaws", [False, True], ids=["same layers", "a layer has thawed"])
def test_an_island_that_is_back_only_for_the_end_takes_the_runs_buffers(cluster, thaws):
    def build(model):
        model.first.requires_grad_(not thaws)
        return normalised(model)

    def train_to_the_end(script):
        script.train(60)
        script.model.requires_grad_(True)
        script.train(60)

    cluster.settings |= {**TUNED, "total_steps": 120}
    a, b = islands = cluster.islands("ab")
    together(islands, Script.join, build)
    b.do(Script.train, 5)
    ended = a.start(train_to_the_end)
    a.await_log("waiting for b to catch up")
    b.do(Script.train, 1)
    ended.result()
    final, other = together(islands, Script.weights)
    alone = nn.BatchNorm1d(2)
    for step in range(120):
        alone(toy.batch("a", step)[0])
    for weights in (final, other):
        del weights["0.num_batches_tracked"]
        torch.testing.assert_close(weights["0.running_mean"], alone.running_mean)
    toy.assert_identical(final, other)
    assert a.do(Script.status).round < 120


def test_a_faster_island_is_not_late_after_it_has_waited(cluster, tmp_path):
    def train(script):
        train_until(script, tmp_path / "never", 0.3 if script.name == "b" else 0.15)

    cluster.settings |= {**TUNED, "total_steps": 36}
    islands = cluster.islands("ab")
    together(islands, Script.join)
    together(islands, train)
    assert "islands wait for each other" in islands[0].log
    lines = list(replay.rounds_in(islands[1].log).values())
    changed = next(i for i, line in enumerate(lines) if line["seconds"])
    assert lines[changed]["began"] - lines[changed - 1]["began"] > 1  # Three fill the period.


def test_sync_and_the_global_group_wait_for_a_slower_island(cluster, torch_layer):
    def train(script, steps):
        for _ in range(steps):
            time.sleep(0.1 if script.name == "b" else 0.002)
            script.step()

    def train_with_calls(script):
        group, sums = zeroband_ext.global_group(), []
        for _ in range(30):
            script.step()
            dist.all_reduce(steps := torch.tensor(script.steps), group=group)
            sums.append(int(steps) / script.steps)
        return sums

    cluster.settings |= TUNED
    islands = cluster.islands("ab")
    together(islands, Script.join)
    for _ in range(2):
        for island in islands:
            island.start(train, 24)
        assert_replays(islands, together(islands, share))
    assert "new plan" in islands[0].log
    assert [each.global_step for each in together(islands, Script.status)] == [48, 48]
    for island in islands:
        island.start(train, 8)
    for sums in together(islands, train_with_calls):
        assert sums[-12:] == [2] * 12  # Each has met the other's call of the same step.
    assert "a call may cover this island alone" in islands[0].log


def test_the_next_model_waits_for_an_island_that_is_late(cluster, tmp_path):
    def move_on(script):
        script.build(seed=1)
        script.steps = 0
        script.train(6)
        return share(script)

    cluster.settings |= TUNED
    a, b = islands = cluster.islands("ab")
    together(islands, Script.join)
    together(islands, Script.train, 6)
    a.do(Script.train, 18)
    a.await_log("b is late")
    moved = a.start(move_on)
    b.do(Script.train, 18)
    toy.assert_identical(b.do(move_on), moved.result())
    assert "are lost" not in b.log


def test_buffers_are_shared_and_a_slower_island_ends_with_the_run(cluster, tmp_path):
    def train(script):
        train_until(script, tmp_path / "never", 0.1 if script.name == "b" else 0.01)
        return script.steps

    cluster.settings |= {**TUNED, "total_steps": 150}
    islands = cluster.islands("ab")
    together(islands, Script.join, normalised)
    fast, slow = together(islands, train)
    assert slow < fast <= 150
    first, second = together(islands, Script.weights)
    for weights in (first, second):
        del weights["0.num_batches_tracked"]  # Each island counts its own.
    toy.assert_identical(first, second)
    assert first["0.running_mean"].any()
    assert not any(each.warnings for each in islands)


@pytest.mark.waiting
def test_a_slow_link_is_not_waited_for_even_once(cluster, network, tmp_path):
    site, ballast = Sites(cluster, network), 400_000
    cluster.settings |= {**TUNED, "sync_every": 12}
    for number in (1, 2):
        network.link(number, megabits=8, round_trip=0.02)
    islands = [site("a", 1), site("b", 2)]
    together(islands, Script.join, ballast=ballast)
    for island in islands:
        island.start(train_until, tmp_path / "stop", 0.05)
    eventually(lambda: rounds_with(islands[0], "ab") >= 4, "rounds")
    (tmp_path / "stop").touch()
    assert_replays(islands, together(islands, share), ballast)
    first = replay.rounds_in(islands[0].log)[1]
    assert first["span"] < replay.FRAGMENTS and first["landed"] > first["began"]
    changes = re.findall("new plan: (.*)", islands[0].log)
    assert "the link is too slow" in changes[0] and "fp32" in changes[-1]
