"""Islands that cannot dial each other meet through a relay, or through an HTTP proxy."""

import contextlib
import json
import random
import re
import resource
import signal
import socket
import time

import psutil
import pytest

from tests.support import connect_proxy, layouts, proxy, sites
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script
from tests.support.sites import ADDRESS, TOKEN, Sites, routes, run_command, train, until_together
from tests.support.story import BALLAST, HEARTBEAT, check
from zeroband_ext import _core
from zeroband_ext._session import http_proxy, process_state
from zeroband_ext.cli.survey import Surveyor

DIRECT = {"kind": "direct", "relay": "", "proxied": []}


def through(relay):
    return {"kind": "relay", "relay": relay, "proxied": []}


def has_met(_script, name):
    return process_state.current.session.has_met(name)


def proxy_at(address):
    return {"https_proxy": address, "no_proxy": ""}


@pytest.fixture
def site(cluster, network):
    return Sites(cluster, network)


@pytest.fixture
def behind_nat(network):
    network.firewall(2)
    network.firewall(3)


@pytest.mark.usefixtures("behind_nat")
def test_islands_that_only_dial_out_train_through_the_coordinator(site):
    site.coordinator()
    train([site("b", 2, 2), site("c", 3, 3, advertise="none")], layouts.ddp)
    watcher = site.process("watcher", 4)
    assert routes(watcher) == {"bc": through(ADDRESS)}
    assert f"b and c: through the relay at {ADDRESS}" in watcher.do(run_command, "status")


@pytest.mark.usefixtures("behind_nat")
def test_they_outlive_the_island_that_linked_them_and_then_the_relay(site, cluster, network):
    cluster.settings["heartbeat_timeout"] = 4  # The hand-over to the spare takes half of it.
    coordinator = site.coordinator()
    a, *pair = [
        site(name, number, min_islands=3) for name, number in zip("abc", (4, 2, 3), strict=True)
    ]
    train([a, *pair], rounds=1)
    watcher = site.process("watcher", 4)
    expected = {"ab": DIRECT, "ac": DIRECT, "bc": through(ADDRESS)}
    eventually(lambda: routes(watcher) == expected, "the routes to be known")
    a.kill()
    together(pair, Script.rounds)
    check(pair, ["abc", "bc"])
    # With no model it takes no part in rounds, so all of their bytes must pass through it.
    site("spare", 4, port=4000).do(Script.status)
    network.link(1, megabits=8)
    before = network.bytes_sent(1)
    pending = [each.start(Script.rounds) for each in pair]
    eventually(lambda: network.bytes_sent(1) > before + BALLAST / 4, "the relay to carry a round")
    coordinator.kill()
    for each in pending:
        each.result()
    until_together(pair, "b", "c")
    check(pair, ["abc", "bc", "bc", "bc"])
    assert routes(watcher, "10.77.0.4:4000")["bc"] == through("10.77.0.4:4000")


@pytest.mark.usefixtures("behind_nat")
def test_without_any_relay_they_go_on_apart_and_merge_when_one_returns(site):
    a, *pair = [site(name, number, min_islands=3) for number, name in enumerate("abc", 1)]
    train([a, *pair], rounds=1)
    a.kill()
    together(pair, Script.rounds)
    assert together(pair, Script.last_round) == [["b"], ["c"]]
    pair[0].do(Script.rounds)
    site("a", 1, min_islands=3).do(Script.status)
    eventually(lambda: all(len(s.islands) > 1 for s in together(pair, Script.status)), "a merge")
    until_together(pair, "b", "c")
    assert check(pair)[:3] == ["abc", "b", "b"]


@pytest.mark.waiting
@pytest.mark.usefixtures("behind_nat")
def test_a_relay_that_falls_silent_gives_way_to_another_within_the_round(site, cluster, network):
    cluster.settings["heartbeat_timeout"] = 4
    coordinator = site.coordinator()
    train(pair := [site("b", 2), site("c", 3)], rounds=1)
    site("spare", 4, port=4000).do(Script.status)
    eventually(lambda: all(together(pair, has_met, "spare")), "the spare to be known")
    network.link(1, megabits=8)
    before = network.bytes_sent(1)
    pending = [each.start(Script.rounds) for each in pair]
    eventually(lambda: network.bytes_sent(1) > before + BALLAST / 4, "the relay to carry a round")
    coordinator.signal(signal.SIGSTOP)
    pending[0].result()
    assert pair[0].do(Script.last_round) == ["b", "c"]
    check(pair, ["bc", "bc"])


def test_a_cut_between_two_islands_is_bridged_by_the_third(site, network):
    """The second cut is between an island and the coordinator's host."""
    islands = [site("a", 1, min_islands=3), site("b", 2), site("c", 3)]
    train(islands, rounds=1)
    watcher = site.process("watcher", 2)

    def await_routes(**kinds):
        def found():
            with contextlib.suppress(RankError):  # While the coordinator moves.
                return {pair: route["kind"] for pair, route in routes(watcher).items()}

        eventually(lambda: found() == {"ab": "direct", **kinds}, f"the routes {kinds}")

    network.split([2], [3])
    await_routes(ac="direct", bc="relay")
    # After a pause of the whole machine, the islands must find their coordinator anew.
    for island in islands:
        island.signal(signal.SIGSTOP)
    time.sleep(0.6 * HEARTBEAT)
    for island in islands:
        island.signal(signal.SIGCONT)
    together(islands, Script.rounds)
    network.heal()
    await_routes(ac="direct", bc="direct")
    network.split([1], [3])
    await_routes(ac="relay", bc="direct")
    together(islands, Script.rounds, 2)
    check(islands, ["abc"] * 4)


def test_a_site_whose_only_way_out_is_an_http_proxy(site, network):
    """It has no route to the run's address, and its packets to the other hosts are dropped."""
    outside, password = "10.99.0.1:29700", "p%40ss%2Fword"
    network.split([3], [1, 2])
    network.firewall(2)
    a = site("a", 1, port=4000, min_islands=3)
    targets = {outside: ADDRESS, "10.77.0.1:4000": "10.77.0.1:4000"}
    made = connect_proxy.ConnectProxy(network.host(4), targets, "Basic bWU6cEBzcy93b3Jk")

    def behind_proxy(user, **settings):
        environment = proxy_at(f"http://{user}:{password}@10.77.0.4:3128/")
        return site("c", 3, coordinator=outside, environment=environment, log="debug", **settings)

    with contextlib.closing(made):
        refused = behind_proxy("stranger", round_timeout=1)
        islands = [a, site("b", 2), behind_proxy("me")]
        train(islands)
        assert made.bytes_passed > 4 * BALLAST
        watcher = site.process("watcher", 4)

        def ways():
            return [(each["kind"], each["proxied"]) for each in routes(watcher).values()]

        expected = [("direct", []), ("proxy", ["c"]), ("relay", ["c"])]
        eventually(lambda: ways() == expected, "the routes to be known")
        table = watcher.do(run_command, "status")
        assert re.search(r"a and c: through the HTTP proxy of c(, \d|\n)", table)
        cause = r"the proxy at 10.77.0.4:3128 \(HTTPS_PROXY\): it answers 407 Proxy Authentication"
        with pytest.raises(RankError, match=cause) as error:
            refused.do(Script.status)
    assert "p%40ss" not in (said := f"{error.value} {refused.log} {islands[2].log}")
    assert "p@ss" not in said


def test_the_proxy_is_asked_where_a_firewall_accepts_in_place_of_the_peer(site, network):
    outside = "10.77.0.2:443"
    site.coordinator()
    made = connect_proxy.ConnectProxy(network.host(4), {outside: ADDRESS}, None)
    with contextlib.closing(made), connect_proxy.listen(network.host(2), 443):
        watcher = site.process("watcher", 3, environment=proxy_at("10.77.0.4:3128"))
        assert routes(watcher, outside) == {}
        cause = r"needs a token.*, through the proxy at 10.77.0.4:3128 \(HTTPS_PROXY\)"
        stranger = site.process(
            "stranger", 3, environment=proxy_at("10.77.0.4:3128"), token=None, insecure=1
        )
        with pytest.raises(RankError, match=cause):
            stranger.do(lambda _: Surveyor(outside).ask())


def test_a_proxy_that_never_answers_does_not_hide_a_death(site, cluster, network):
    """It is set only for downloads. The heartbeat timeout is longer than the test's patience."""
    cluster.settings |= {"heartbeat_timeout": 600, "min_islands": 3}
    with connect_proxy.listen(network.host(4), 3128):
        a, *pair = islands = [
            site(name, number, environment=proxy_at("10.77.0.4:3128"))
            for number, name in enumerate("abc", 1)
        ]
        train(islands, rounds=1)
        a.kill()
        together(pair, Script.rounds)
    check(pair, ["abc", "bc"])


@pytest.mark.usefixtures("behind_nat")
def test_a_relay_passes_on_only_ciphertext(site, cluster, network):
    """It changes no byte, so what it sees is what the wire carries on both of its legs."""
    network.tap(cluster.folder / "tap")
    site.coordinator()
    islands = [site("b", 2), site("c", 3)]
    together(islands, lambda script: script.join(seed=ord(script.name), ballast=BALLAST))
    heard = (cluster.folder / "tap").read_bytes()
    weights = islands[0].do(Script.weights)["ballast"].numpy().tobytes()
    assert not any(weights[at : at + 16] in heard for at in range(0, len(weights), 100_000))
    # Had the relay decrypted the weights and encrypted them again, no piece would come twice.
    places = range(len(heard) // 4, 3 * len(heard) // 4, len(heard) // 64)
    assert len(heard) > 2 * len(weights)
    assert sum(heard.count(heard[at : at + 32]) == 2 for at in places) > len(places) / 2


def ask_relay(address, purpose, island, has_token=0):
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    greeting = proxy.GREETING.pack(purpose, 0, 0, proxy.VERSION, proxy.VERSION, 0, island)
    connection.sendall(proxy.PREAMBLE.pack(b"ZBND", proxy.VERSION, has_token, 0) + greeting)
    return connection


def test_only_holders_of_the_token_may_use_a_relay(cluster):
    """Here an island leads on to its coordinator."""
    _, b = cluster.islands("ab", token=TOKEN)
    relay = b.do(lambda _: process_state.current.session.address)

    def status(token):
        access = _core.Access([], token, False, http_proxy.NONE)
        return json.loads(_core.request_status(f"via {relay}", "{}", access, 30))

    assert status(TOKEN)["coordinator"] == "a"
    for token, cause in (("another", "another token"), ("", "needs a token")):
        with pytest.raises(_core.PeerError, match=cause):
            status(token)
    for has_token in (0, 1):
        with ask_relay(relay, proxy.RELAY, 0, has_token) as connection:
            answer = b""
            with contextlib.suppress(ConnectionResetError):
                answer = connection.makefile("rb").read()
            assert answer.count(b"ZBND") <= 1, "the coordinator has answered"


def test_a_relay_holds_no_data_and_a_bounded_number_of_connections(cluster):
    process = cluster.launch("coordinator")
    process.do(lambda _: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 400)))
    relay = psutil.Process(sites.serve(process).processes[0].pid)
    memory, descriptors = relay.memory_info().rss, relay.num_fds()
    with contextlib.ExitStack() as stack:
        sink, source = (
            stack.enter_context(ask_relay(cluster.address, purpose, 7))
            for purpose in (proxy.PARK, proxy.RELAY)
        )
        for end in (sink, source):
            assert end.makefile("rb").read(9) == b"ZBND\x07\x00\x00\x00\x00"
        data, sent = memoryview(random.Random(0).randbytes(64 << 20)), 0
        source.settimeout(0.3)
        with pytest.raises(TimeoutError):  # Nobody reads, so the sender is held back.
            while sent < len(data):
                sent += source.send(data[sent:])
        for island in range(100, 400):
            stack.enter_context(ask_relay(cluster.address, proxy.PARK, island)).recv(8)
        eventually(lambda: relay.num_fds() == descriptors + 200, "half of its hard limit in use")
        assert relay.memory_info().rss - memory < 2 << 20 < sent
        source.shutdown(socket.SHUT_WR)
        assert sink.makefile("rb").read() == data[:sent]
    eventually(lambda: relay.num_fds() == descriptors, "the descriptors to be given back")


@pytest.mark.launching
@pytest.mark.usefixtures("behind_nat", "torch_layer")
def test_the_doctor_shows_a_relayed_route(site, network):
    network.link(1, megabits=100)
    site.coordinator()
    doctors = [site.process("b", 2), site.process("c", 3, advertise="none")]
    for output in together(doctors, run_command, "doctor"):
        assert f"between b and c: through the relay at {ADDRESS}" in output and "Mbit/s" in output
