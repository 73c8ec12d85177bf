"""Addressing and partitions, between network namespaces."""

import os
import re
import subprocess
import time

import pytest
import torch.distributed as dist

from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, eventually, free_port, together
from tests.support.script import Script
from tests.support.sites import TOKEN, Sites, train, until_together
from tests.support.story import BALLAST, check
from zeroband_ext.dropin import job


@pytest.fixture
def site(cluster, network):
    return Sites(cluster, network)


def test_ipv6(site):
    train(
        [site("a", 1, coordinator="[fd77::1]:29700"), site("b", 2, coordinator="[fd77::1]:29700")]
    )


def test_host_names_and_several_coordinators(cluster):
    seeds = f"localhost:{free_port()} , tcp://localhost:{free_port()}"
    train(cluster.islands("abc", coordinator=seeds, token=TOKEN))


def test_any_members_address_leads_to_the_run(site):
    a, b = site("a", 1, min_islands=3), site("b", 2, port=4000)
    together([a, b], Script.status)
    train([a, b, site("c", 3, coordinator="10.77.0.2:4000")])


def test_islands_that_can_only_dial_out(site, network):
    network.firewall(2)
    islands = [site("a", 1, 2, min_islands=3), site("b", 2, 2), site("c", 3, 2, advertise="none")]
    train(islands, layouts.fsdp2)


def test_a_firewall_with_mapped_ports(site, network):
    network.firewall(2)
    network.firewall(1, {29700: 29700, 7000: 5000, 7001: 5001})
    train([site("a", 1, 2, port=5000, advertise="10.77.0.1:7000"), site("b", 2, 2)], layouts.fsdp2)


def test_an_island_of_two_nodes(site, cluster, network):
    environment = {"MASTER_ADDR": "10.77.0.2", "GLOO_SOCKET_IFNAME": "eth0"}
    nodes = [network.host(2), network.host(3)]
    train(
        [site("a", 1), cluster.island("b", 2, namespaces=nodes, environment=environment)],
        layouts.ddp,
    )


@pytest.mark.parametrize(
    ("size", "hosts"), [("node", [1, 1, 2, 2]), (2, [1, 2, 3, 4])], ids=["node", "two-nodes-each"]
)
def test_island_size_cuts_a_job_of_several_nodes(cluster, network, size, hosts):
    """With no coordinator and no token: the islands get both from the job."""

    def train(script):
        rank = script.rank
        os.environ["LOCAL_RANK"] = str(rank - hosts.index(hosts[rank]))
        job.cut()  # As `import torch` does, which here came before the settings.
        dist.init_process_group("zeroband")
        script.name = "ab"[rank // 2]
        script.join(layouts.fsdp2, ballast=BALLAST)
        weights = script.rounds(2)
        return (script.status().island, dist.get_rank(), dist.get_world_size()), weights

    environment = {
        "MASTER_ADDR": "10.77.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "eth0",
        "LOCAL_WORLD_SIZE": str(hosts.count(1)),
    }
    nodes = [network.host(number) for number in hosts]
    whole = cluster.launch(
        "job", 4, nodes, environment, island=None, coordinator=None, island_size=size
    )
    places, weights = zip(*whole.start(train).of_each_rank(), strict=True)
    assert list(places) == [(f"island{rank // 2}", rank % 2, 2) for rank in range(4)]
    toy.assert_identical(*weights)
    reference.assert_diloco(weights[0], ["ab"] * 2)


@pytest.mark.waiting
def test_an_island_on_a_slow_uplink_is_relieved_of_summing(site, network):
    """An island sends its own values once, and once more for each part that it sums."""
    ballast = 800_000
    for number, megabits in ((1, 48), (2, 48), (3, 8)):
        network.link(number, megabits)
    islands = [
        site(name, number, min_islands=3, codec="fp32", heartbeat_timeout=10)
        for number, name in enumerate("abc", 1)
    ]
    together(islands, Script.join, ballast=ballast)

    def copies_sent_in_a_round(script):
        before = script.status().bytes_sent
        script.rounds()
        return (script.status().bytes_sent - before) / (4 * ballast)

    rounds = [together(islands, copies_sent_in_a_round)]
    while rounds[-1][2] > 1.05:
        assert len(rounds) < 8, rounds
        rounds.append(together(islands, copies_sent_in_a_round))
    assert rounds[0][2] > 1.2 and sum(rounds[-1][:2]) > 2.9, rounds
    check(islands, ["abc"] * len(rounds))


def test_without_a_token_only_loopback_is_used(site, network):
    with pytest.raises(RankError, match="without a token only loopback is used"):
        site("a", 1, token=None).do(Script.status)
    site("a", 1, token=None, coordinator="localhost:29700").do(Script.status)
    listening = subprocess.check_output(["ss", "-N", network.host(1), "-Hltn"], text=True)
    assert set(re.findall(r"(\S+):\d+ ", listening)) == {"127.0.0.1"}


def test_insecure_allows_a_trusted_network(site):
    train([site(name, number, token=None, insecure=1) for number, name in enumerate("ab", 1)])


def test_nothing_readable_crosses_the_network(site, cluster, network):
    network.tap(cluster.folder / "tap")
    train([site("a", 1, run="plaintext-run"), site("b", 2, run="plaintext-run")])
    heard = (cluster.folder / "tap").read_bytes()
    assert b"ZBND" in heard and len(heard) > 10_000
    assert not any(word in heard for word in (b"plaintext-run", b"ballast", TOKEN.encode()))


def test_two_islands_that_cannot_reach_each_other_do_not_stall_the_run(site, network):
    network.split([2], [3])
    train([site("a", 1, min_islands=3), site("b", 2), site("c", 3)])


def test_a_link_that_connects_but_carries_nothing_gives_way_to_a_relay(site, network):
    network.split([2], [3], longest_packet=1400)
    site.coordinator()
    islands = [site("b", 2), site("c", 3)]
    together(islands, Script.join, ballast=BALLAST)
    until_together(islands, "b", "c")
    assert check(islands)[-1] == "bc"


@pytest.mark.waiting
def test_with_no_relay_such_a_link_costs_only_the_newer(site, network):
    site("host", 1, min_islands=1).do(Script.status)
    a, b = site("a", 2), site("b", 3, round_timeout=8)
    train([a, b], rounds=1)
    network.firewall(1)
    network.split([2], [3], longest_packet=1400)
    stranded = b.start(Script.rounds)
    a.do(Script.rounds)
    check([a], ["ab", "a"])
    a.await_log(r"b is left out until it has a link to a \(10.77.0.2:\d+\)")
    with pytest.raises(RankError, match="gave up after ZEROBAND_ROUND_TIMEOUT"):
        stranded.result()


def test_an_address_that_cannot_be_reached_is_named(site, cluster, network):
    network.split([2], [3])
    a = site("a", 2, min_islands=1)
    host = site("host", 1, min_islands=1)  # It has no model, so it only coordinates.
    together([host, a], Script.status)
    a.do(Script.join, ballast=BALLAST)
    b = site("b", 3, round_timeout=3)
    b.do(Script.status)
    network.firewall(1)  # It goes on coordinating, and takes no connection to relay.
    with pytest.raises(RankError, match=r"a link to a \(10.77.0.2:\d+\)"):
        b.do(Script.join, seed=1, ballast=BALLAST)
    a.do(Script.rounds)
    check([a], ["a"])


def test_a_split_of_two_and_two_heals_and_most_work_wins(site, network):
    a, b, c, d = islands = [site(n, i, min_islands=4) for i, n in enumerate("abcd", 1)]
    train(islands, rounds=1)
    network.split([1, 2], [3, 4])
    sides = [
        i.start(Script.rounds, rounds) for i, rounds in zip(islands, (1, 1, 3, 3), strict=True)
    ]
    reference.assert_diloco(sides[0].result(), ["abcd", "ab"], a.codec)
    sides[2].result()
    check([c, d], ["abcd", "cd", "cd", "cd"])
    network.heal()
    eventually(
        lambda: all(len(s.islands) == 4 for s in together(islands, Script.status)), "a merge"
    )

    def until_all_are_in(script):
        while sorted(script.last_round()) != list("abcd"):
            script.rounds()
            time.sleep(0.02)

    together(islands, until_all_are_in)
    assert check([c, d, a, b])[-1] == "abcd"
    assert "fallen out of step" in a.log and "fallen out of step" in b.log


@pytest.mark.waiting
def test_a_download_slower_than_three_rounds_survives_its_donor(site, network):
    a, b = islands = [site("a", 1), site("b", 2)]
    together(islands, Script.join, ballast=BALLAST)
    together(islands, Script.rounds)
    network.link(3, megabits=12)
    c = site("c", 3)
    c.start(Script.join, seed=1, ballast=BALLAST)
    sent = lambda: sum(s.bytes_sent for s in together(islands, Script.status))  # noqa: E731
    before = sent()
    eventually(lambda: sent() > before + 500_000, "the download to begin")
    together(islands, Script.rounds, 3)
    assert not c.queue[-1].done()
    b.kill()

    def at_a_pace_that_the_link_can_follow(script):
        while "c (no steps)" not in script.last_round():
            time.sleep(0.5)
            script.rounds()

    a.do(at_a_pace_that_the_link_can_follow)
    together([a, c], Script.rounds)
    check([a, c])
    assert a.do(Script.last_round) == ["a", "c"]
