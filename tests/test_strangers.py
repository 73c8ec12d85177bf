"""What is not of the run is turned away at its ports, and the run goes on."""

import contextlib
import os
import random
import socket
import struct

import pytest
import torch

import zeroband_ext
from tests.support import layouts
from tests.support.cluster import RankError, eventually, free_port, together
from tests.support.script import Script
from tests.support.story import BALLAST, check, start
from zeroband_ext._session import process_state

TOKEN = "correct horse battery staple"
MAX_PENDING = 128


def preamble(version=5, has_token=0):
    return struct.pack("<4sHH", b"ZBND", version, has_token)


def message(length, body=b""):
    return preamble() + struct.pack("<12xHH16x", 5, 5) + struct.pack("<II56x", 1, length) + body


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def assert_closed(connection):
    with connection, contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def addresses_of(cluster, islands):
    return [cluster.address, *together(islands, lambda _: process_state.current.session.address)]


@pytest.mark.parametrize("token", [None, TOKEN])
def test_bad_bytes_are_turned_away(cluster, token):
    islands = start(cluster, "ab", token=token)
    noise = random.Random(0).randbytes(5000)
    for address in addresses_of(cluster, islands):
        for sent in (
            noise,
            b"GET / HTTP/1.1\r\n\r\n",
            preamble(version=1, has_token=bool(token)),
            preamble(has_token=not token),
            preamble(has_token=bool(token)) + noise,
            message(0xFFFFFFFF),
            message(len(noise), noise),
            message(5000, b"[" * 5000),
            message(7, b"[99,{}]"),
        ):
            connection = connect(address)
            connection.sendall(sent)
            assert_closed(connection)
    together(islands, Script.rounds)
    check(islands, ["ab"] * 2)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_idle_connections_are_bounded_and_closed(cluster, token):
    a, _ = islands = start(cluster, "ab", token=token)
    descriptors = lambda: len(os.listdir(f"/proc/{a.processes[0].pid}/fd"))  # noqa: E731
    before = descriptors()
    idle = [connect(cluster.address) for _ in range(600)]
    for connection in idle:
        with contextlib.suppress(ConnectionResetError):
            connection.recv(8)
    assert descriptors() <= before + MAX_PENDING + 8
    c = cluster.island("c")
    c.do(Script.status)
    together(islands, Script.rounds)
    check(islands, ["ab"] * 2)
    for connection in idle:
        assert_closed(connection)
    eventually(lambda: descriptors() <= before + 8, "the descriptors to be given back")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"token": "another"}, "it has another token"),
        ({"token": None}, "it needs a token"),
        ({"run": "other"}, "it serves the run default, not other"),
        ({"sync_every": 4}, "ZEROBAND_SYNC_EVERY is 4 here and 3 in the run"),
        ({"codec": "int8"}, "ZEROBAND_CODEC is int8 here and fp32 in the run"),
        ({"ballast": 5}, rf"parameter ballast has shape \[5\] here and \[{BALLAST}\] in the run"),
        ({"ballast": 0}, "parameter ballast is trained in the run but not here"),
    ],
)
def test_a_newcomer_that_differs_is_refused_with_the_cause(cluster, settings, cause):
    islands = start(cluster, "ab", token=TOKEN)
    settings = dict(settings)
    ballast = settings.pop("ballast", BALLAST)
    with pytest.raises(RankError, match=f"DistBackendError: .*{cause}"):
        cluster.island("c", **settings).do(Script.join, ballast=ballast)
    together(islands, Script.rounds)
    check(islands, ["ab"] * 2)


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (preamble(version=8), "it speaks protocol version 8"),
        (b"SSH-2.0-OpenSSH_9.2\r\n", "another program is using that port"),
        (b"", "gave up after ZEROBAND_ROUND_TIMEOUT of waiting for .* coordinator at 127.0.0.1"),
    ],
)
def test_something_else_at_the_coordinators_address(cluster, greeting, cause):
    with socket.create_server(("127.0.0.1", int(cluster.address.split(":")[1]))) as server:
        server.settimeout(30)
        pending = cluster.launch("a", 2, round_timeout=2).start(Script.init)
        with server.accept()[0] as connection:
            connection.sendall(greeting)
            with pytest.raises(RankError, match=cause):
                pending.result()


def test_a_port_in_use_is_named_on_every_rank_and_init_may_be_tried_again(cluster):
    port = free_port(2)
    island = cluster.launch("a", 2, port=port)
    cause = rf"cannot listen on port {port + 1} \(ZEROBAND_PORT\)"
    with socket.create_server(("127.0.0.1", port + 1)), pytest.raises(RankError, match=cause):
        island.do(Script.init)
    island.do(Script.init)


def test_too_few_islands_is_an_error_within_the_deadline(cluster):
    island = cluster.island("a", round_timeout=3)
    with pytest.raises(RankError, match="ZEROBAND_MIN_ISLANDS is 2 and the run has only a"):
        island.do(Script.join)
    assert "waiting for more islands" in island.log


def test_the_token_shows_nowhere(cluster):
    def reveal(script):
        torch.save(script.optimizer.state_dict(), cluster_folder / f"{script.name}.pt")
        island = process_state.current.session
        return repr([zeroband_ext.Options(token=TOKEN), island.settings, script.status()])

    cluster_folder = cluster.folder
    islands = start(cluster, "ab", token=TOKEN, log="debug")
    assert TOKEN not in "".join(together(islands, reveal))
    together(islands, Script.leave)
    assert not any(TOKEN.encode() in file.read_bytes() for file in cluster.folder.iterdir())


def test_a_handshake_that_the_peer_aborts_harms_no_other_connection(cluster):
    islands = start(cluster, "ab", 2, layouts.ddp, token=TOKEN)
    fatal_alert = bytes([21, 3, 3, 0, 2, 2, 40])
    for address in addresses_of(cluster, islands) * 3:
        connection = connect(address)
        connection.sendall(preamble(has_token=1) + fatal_alert)
        assert_closed(connection)
    together(islands, Script.rounds)
    check(islands, ["ab"] * 2)
