"""`zeroband evict`"""

import signal

import pytest

from tests.support import reference, toy
from tests.support.cluster import RankError, together
from tests.support.commands import events, fails, succeeds, survey, training
from tests.support.script import Script


@pytest.fixture
def run(cluster):
    cluster.settings |= {"token": "secret", "heartbeat_timeout": 3}
    islands = cluster.islands("abc")
    together(islands, Script.join)
    together(islands, Script.rounds)
    return islands


def address_of(cluster, name):
    return next(each["address"] for each in survey(cluster)["islands"] if each["name"] == name)


@pytest.mark.parametrize("evicted", [0, 2], ids=["the coordinator's", "another"])
def test_no_later_round_has_the_island(cluster, run, evicted):
    address, out = address_of(cluster, "b"), run.pop(evicted)
    in_its_round = out.start(Script.rounds)
    assert f"{out.name} is out of the run from round 2" in succeeds(cluster, "evict", out.name)
    with pytest.raises(RankError, match=r"refused by the run: \S+@\S+ has evicted this name"):
        in_its_round.result()
    weights = together(run, Script.rounds, 2)
    toy.assert_identical(*weights)
    reference.assert_diloco(weights[0], ["abc", *["".join(each.name for each in run)] * 2])
    assert survey(cluster, address)["evicted"] == [out.name]
    assert f"has evicted {out.name}" in events(cluster, "evicted", address)[0]["text"]


@pytest.mark.waiting
def test_the_name_stays_out_under_a_new_coordinator_until_undo(cluster, run):
    a, b, c = run
    address = address_of(cluster, "b")
    c.signal(signal.SIGSTOP)
    succeeds(cluster, "evict", "c")
    c.kill()
    a.kill()
    b.do(Script.rounds)
    with pytest.raises(RankError, match="has evicted this name"):
        cluster.island("c", coordinator=address).do(Script.join)
    succeeds(cluster, "evict", "c", "--undo", address)
    with training(cluster, [b]):
        c = cluster.island("c", coordinator=address)
        c.do(Script.join)
        c.kill()
    assert events(cluster, "readmitted", address) and not survey(cluster, address)["evicted"]


@pytest.mark.waiting
def test_an_evicted_host_that_restarts_brings_no_state_in(cluster, run):
    a, b, c = run
    address = address_of(cluster, "b")
    assert f"the address {address}" in succeeds(cluster, "evict", "a")
    a.kill()

    def train_alone(script):
        script.join(seed=5)
        while True:
            script.rounds()

    with pytest.raises(RankError, match="has evicted this name"):
        cluster.island("a", min_islands=1).do(train_alone)
    reference.assert_diloco(together([b, c], Script.rounds)[0], ["abc", "bc"])
    assert survey(cluster, address)["evicted"] == ["a"]


def test_what_cannot_be_evicted_is_named(cluster, run):
    assert "no island x; it has a, b and c" in fails(cluster, "evict", "x")
    assert "b has not been evicted" in fails(cluster, "evict", "b", "--undo")
    assert "at most 100 printable" in fails(cluster, "evict", "b\x1b[2J")
    assert "token" in fails(cluster, "evict", "b", token="another")
    assert not events(cluster, "evicted")
    run.pop().kill()
    together(run, Script.rounds)
    succeeds(cluster, "evict", "c")  # It may be about to restart.
    succeeds(cluster, "evict", "b")
    assert "only island that has the run's latest model" in fails(cluster, "evict", "a")
    run[0].do(Script.rounds)


def test_the_only_address_of_a_run_is_not_evicted(cluster):
    islands = [*cluster.islands("a", min_islands=2), *cluster.islands("b", advertise="none")]
    together(islands, Script.join)
    together(islands, Script.rounds)
    assert "only island that accepts connections" in fails(cluster, "evict", "a")
