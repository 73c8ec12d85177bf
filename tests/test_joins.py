"""A joiner gets in or is told why not, and no slow link holds the others for long."""

import threading
import time

import pytest

from tests.support import layouts, toy
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script
from tests.support.story import BALLAST, check, on_hosts, until_round_of
from zeroband_ext._session import process_state

pytestmark = pytest.mark.waiting

STATE_BYTES = 8 * BALLAST


def bytes_sent(*islands):
    return sum(s.bytes_sent for each in islands for s in each.start(Script.status).of_each_rank())


def train_until(pending, islands):
    def step():
        time.sleep(0.1)
        return pending.done() or not together(islands, Script.step)

    eventually(step, "the join to end")


@pytest.mark.parametrize("period", [20, "2200ms"])
def test_a_joiner_gets_in_though_rounds_are_further_apart_than_the_timeout(cluster, period):
    cluster.settings |= {"sync_every": period, "round_timeout": 1, "heartbeat_timeout": 2}
    c = cluster.launch("c")
    a, b = islands = [cluster.launch(name, min_islands=2) for name in "ab"]
    together([a, b, c], Script.build)
    together(islands, Script.init)
    together(islands, Script.sync)
    together(islands, until_round_of, "ab", pause=0.1)
    c.start(Script.init)
    together([a, b, c], until_round_of, "abc", pause=0.1, longest=40)
    toy.assert_identical(*together([a, b, c], Script.weights))
    assert "later than" not in a.log


def test_a_late_island_returns_over_a_link_that_is_slower_than_the_steps(cluster, network):
    site = on_hosts(cluster, network, round_timeout=3)
    a, _ = islands = [site(name) for name in "ab"]
    together(islands, Script.join, ballast=BALLAST // 4)
    network.link(2, megabits=4)  # 0.2 s for a round's update.
    together(islands, Script.rounds)
    a.do(Script.rounds, 12)  # More than the log of updates holds.
    together(islands, until_round_of, "ab", pause=0)
    check(islands)


def test_a_download_may_take_longer_than_the_round_timeout(cluster, network):
    site = on_hosts(cluster, network, round_timeout=2)
    islands = [site(name) for name in "ab"]
    together(islands, Script.join, ballast=BALLAST // 2)
    together(islands, Script.rounds)
    network.link(3, megabits=5)  # 2.6 s for the state alone.
    islands.append(c := site("c"))
    c.start(Script.join, seed=4, ballast=BALLAST // 2)
    together(islands, until_round_of, "abc")
    check(islands)
    assert "later than" not in islands[0].log


def test_in_ddp_mode_a_joiner_that_is_too_slow_is_told_so_and_stalls_the_run_once(cluster, network):
    site = on_hosts(cluster, network, mode="ddp", round_timeout=2)
    a, _ = run = [site(name) for name in "ab"]
    together(run, Script.build, ballast=BALLAST)
    together(run, Script.train, 2)
    network.link(3, megabits=2)  # 6 s for the weights.
    sent = []
    for _ in range(2):
        c = site("c")
        c.do(Script.build, ballast=BALLAST)
        joining = c.start(Script.step)
        train_until(joining, run)
        with pytest.raises(RankError, match=r"its link cannot bring it .* ZEROBAND_MODE=diloco"):
            joining.result()
        sent.append(c.do(lambda script: script.status().bytes_sent))
        c.kill()
    toy.assert_identical(*together(run, Script.train, 2))
    assert sent[1] < sent[0] and a.log.count("c joined") == 1


def _awaited(_):
    return process_state.current.session.status()["waiting"]


def test_a_degraded_link_is_named_and_left_out_until_it_heals(cluster, network):
    site = on_hosts(cluster, network, min_islands=3, round_timeout=2, heartbeat_timeout=4)
    a, b, c = islands = [site(name) for name in "abc"]
    together(islands, Script.join, ballast=BALLAST)
    together(islands, Script.rounds)
    together([a, b], Script.train, 2)
    # The news that c has reached the round goes first, or c might seem late instead.
    c.start(until_round_of, "abc")
    eventually(lambda: a.do(_awaited) == "a and b to reach round 2", "c to reach the round")
    network.link(3, megabits=0.4)  # 10 s for a round.
    together([a, b], Script.rounds)
    network.link(3, megabits=1000)
    together([a, b], until_round_of, "abc")
    assert check(islands)[1] == "ab"
    assert a.warnings[0].startswith("the link of c has held the others up")


def test_a_snapshot_crosses_between_islands_once_for_all_replicas(cluster):
    cluster.settings |= {"mode": "ddp", "codec": "int4", "min_islands": 1, "log": "debug"}
    a = cluster.island("a", 3)
    a.start(Script.build, layouts.ddp, toy.adam, ballast=BALLAST)
    a.do(Script.train, 2)
    b = cluster.island("b", 3)
    b.do(Script.build, layouts.ddp, toy.adam, seed=4, ballast=BALLAST)
    b.start(Script.step)

    def until_joined(script):
        while not script.agree("b (no steps)" in script.last_round()):
            script.step()
            time.sleep(0.1)

    a.do(until_joined)
    snapshot = 12 * BALLAST  # The weights and Adam's two moments.
    assert snapshot < bytes_sent(a) < 1.3 * snapshot

    def own_weights(script):
        while script.status().global_step < last:
            script.step()
        return toy.weights_of(script.model)

    last = a.do(Script.status).global_step + 2
    pending = [island.start(own_weights) for island in (a, b)]
    toy.assert_identical(*(weights for each in pending for weights in each.of_each_rank()))


def test_a_download_survives_the_loss_of_an_island_with_another_layout(cluster, network):
    site = on_hosts(cluster, network, min_islands=2)
    a, b = site("a"), site("b", 2)
    for island, layout in ((a, layouts.plain), (b, layouts.fsdp2)):
        island.start(Script.join, layout, ballast=2 * BALLAST)
    together([a, b], Script.rounds)
    before = bytes_sent(a, b)
    network.link(3, megabits=16)
    c = site("c")
    c.do(_say_when_fetched, 0.6)
    c.start(Script.join, seed=4, ballast=2 * BALLAST)
    c.await_log("that much has come")
    from_b = bytes_sent(b)
    b.kill()
    eventually(lambda: a.do(_has_all("c")), "c to have the state")
    assert bytes_sent(a) + from_b - before < 1.55 * 2 * STATE_BYTES
    together([a, c], until_round_of, "ac")
    check([a, c])


def _say_when_fetched(_, fraction):
    def watch():
        status = process_state.current.session.status
        eventually(lambda: status()["fraction"] >= fraction, "the download")
        print("that much has come", flush=True)

    threading.Thread(target=watch, daemon=True).start()


def _has_all(name):
    def ask(_):
        islands = process_state.current.session.islands()
        return any(each["name"] == name and not each["behind"] for each in islands)

    return ask


@pytest.mark.parametrize("restart_at", [1, 3], ids=["before", "after"])
def test_a_restarted_island_that_thaws_a_layer_late_stops_nobody(cluster, restart_at):
    def train(script, rounds):
        for _ in range(3 * rounds):
            script.model.head.requires_grad_(script.steps >= 6)  # By the script's own count.
            script.step()

    def train_until_all_have_thawed(script):
        while script.steps < 12 or len(script.last_round()) < 3 or script.status().round < last:
            train(script, 1)
            time.sleep(0.02)
        return script.weights()

    a, b, c = islands = cluster.islands("abc", round_timeout=4)
    together(islands, Script.build)
    together(islands, train, restart_at)
    c.kill()
    c = cluster.island("c")
    c.do(Script.build)
    last = 40
    toy.assert_identical(*together([a, b, c], train_until_all_have_thawed))
    assert "c" in a.contributors()[last]


def test_an_island_that_is_late_for_every_round_is_told_so(cluster):
    def miss_a_round():
        a.do(Script.rounds)
        pending = b.start(Script.rounds)
        a.do(Script.until_joined_by, "b")
        pending.result()

    a, b = islands = cluster.islands("ab", round_timeout=2)
    together(islands, Script.join)
    miss_a_round()
    together(islands, Script.rounds)  # That clears its record.
    miss_a_round()
    a.do(Script.rounds)
    with pytest.raises(RankError, match=r"twice running .* ZEROBAND_SYNC_EVERY as a time"):
        b.do(Script.rounds)
    a.do(Script.rounds)
    assert a.log.count("b is later than") == 3
