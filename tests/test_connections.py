"""Connections that are reset or slow, and seeds that mislead."""

import json
import signal
import socket
import time

import pytest
import torch
from torch import nn

from tests.support import toy
from tests.support.cluster import eventually, free_port, together
from tests.support.script import Script
from tests.support.sites import TOKEN, Sites
from tests.support.story import check, start
from zeroband_ext import _core
from zeroband_ext._session import http_proxy, process_state

MEBIBYTE = 1 << 20


@pytest.fixture
def site(cluster, network):
    return Sites(cluster, network)


@pytest.mark.waiting
@pytest.mark.parametrize("route", ["direct", "relayed"])
def test_resets_cost_their_unacknowledged_chunks_and_not_the_round(site, cluster, network, route):
    ballast = 3_000_000
    cluster.settings |= {"codec": "fp32", "heartbeat_timeout": 10}
    if route == "relayed":
        network.firewall(2)
        network.firewall(3)
    site.coordinator()
    a, _ = islands = [site("a", 2), site("b", 3)]
    together(islands, Script.join, ballast=ballast)
    for number in (2, 3):
        network.link(number, megabits=100, round_trip=0.004)
    attempt = lambda _: process_state.current.session.view()["attempt"]  # noqa: E731
    first, before, on_wire = a.do(attempt), a.do(Script.status).bytes_sent, network.bytes_sent(2)
    pending = [each.start(Script.rounds) for each in islands]
    for part in (0.7, 0.85):
        mark = on_wire + part * 4 * ballast
        eventually(lambda m=mark: network.bytes_sent(2) > m, "the round to get further")
        network.reset(2, everything=True)
    for each in pending:
        each.result()
    # Starting again would make it 1.85.
    copies = (a.do(Script.status).bytes_sent - before) / (4 * ballast)
    assert 1.01 < copies < 1.7 and a.do(attempt) == first
    check(islands, ["ab"])
    assert not any(each.warnings or "lost" in each.log for each in islands)


@pytest.mark.waiting
def test_an_owner_is_sent_only_so_much_while_an_island_is_slow(cluster):
    """An island may be 64 MiB ahead, however many ranks it has. Here it has 80 for each owner."""

    def prepare(_):
        process_state.current.session.core.prepare_for_calls()
        process_state.current.session.wait_for_view(started=True)

    def submit(script):
        script.work = process_state.current.session.core.sum_bytes(240 * MEBIBYTE)

    def received():
        access = _core.Access([], "", False, http_proxy.NONE)
        status = json.loads(_core.request_status(cluster.address, "{}", access, 30))
        [owner] = [each for each in status["islands"] if each["view"]["name"] == "b"]
        return owner["metrics"]["bytes_received"]

    cluster.settings |= {"heartbeat_timeout": 3, "min_islands": 3}
    a, b, c = islands = [cluster.island("a", 2), cluster.island("b"), cluster.island("c")]
    together(islands, prepare)
    together([a, b], submit)
    eventually(lambda: received() >= 64 * MEBIBYTE, "the windows to fill")
    time.sleep(0.8)
    assert received() < 65 * MEBIBYTE
    c.do(submit)
    outcomes = together(islands, lambda script: process_state.current.session.wait(script.work))
    assert [len(each["contributors"]) for each in outcomes] == [3] * 3


def test_a_rank_that_cannot_be_dialled_is_tried_ever_less_often(cluster):
    """Its own connections work, so the link is up."""
    with socket.create_server(("127.0.0.1", free_port())) as wrong:
        wrong.settimeout(30)
        a = cluster.island("a")
        a.queue[-1].result()
        address = "{}:{}".format(*wrong.getsockname())
        b = cluster.island("b", advertise=address, port=free_port())
        together([a, b], Script.join)
        wrong.accept()[0].close()
        tries, began = 0, time.monotonic()
        while time.monotonic() - began < 1.5:
            wrong.accept()[0].close()
            tries += 1
    # A slow machine only makes them fewer.
    assert tries <= 10


@pytest.mark.parametrize("other", [{"run": "next"}, {"token": "another"}], ids=["run", "token"])
def test_another_run_at_one_of_two_addresses_does_not_keep_a_joiner_out(cluster, other):
    a, _ = start(cluster, "ab", token=TOKEN, heartbeat_timeout=10)
    wrong = f"127.0.0.1:{free_port()}"
    cluster.island("x", coordinator=wrong, min_islands=1, **other).do(Script.status)
    a.signal(signal.SIGSTOP)  # So that the wrong address is the first to answer.
    c = cluster.island("c", coordinator=f"{wrong},{cluster.address}")
    time.sleep(0.5)
    assert not c.queue[-1].done()
    a.signal(signal.SIGCONT)
    c.do(Script.status)
    assert c.do(lambda _: process_state.current.session.has_met("b"))


@pytest.mark.parametrize(
    ("blocks", "megabits", "heartbeat"),
    [
        (16, 0.5, 2),
        pytest.param(100, 1, 4, marks=pytest.mark.slow),
        pytest.param(100, 2, 4, marks=pytest.mark.slow),
    ],
)
def test_a_description_that_takes_longer_than_the_heartbeat_timeout(
    site, cluster, network, blocks, megabits, heartbeat
):
    def train(script):
        torch.manual_seed(0)
        layers = ([nn.Linear(2, 2) for _ in range(50)] for _ in range(blocks))
        model = nn.Sequential(*(nn.Sequential(*each) for each in layers))
        optimizer = toy.sgd(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, ord(script.name) / 100)
        for _ in range(2):
            optimizer.step()
        return torch.cat([each.detach().flatten() for each in model.parameters()])

    cluster.settings |= {"heartbeat_timeout": heartbeat, "sync_every": 1}
    network.link(2, megabits)
    for host in (1, 2):
        network.limit_packets(host, 2048)
    islands = [site("a", 1), site("b", 2)]
    toy.assert_identical(*together(islands, train))
    assert network.bytes_sent(2) * 8 / (megabits * 1e6) > 1.2 * heartbeat
    assert [sorted(each) for each in islands[0].contributors().values()] == [["a", "b"]] * 2
    assert "silent" not in islands[0].log and "lost" not in islands[1].log
