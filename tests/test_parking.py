"""A firewall can forget a parked connection unnoticed, so other losses must bring a new one."""

import contextlib
import select
import socket
import threading
import time

import pytest

from tests.support import proxy, sites
from tests.support.cluster import eventually, free_port

pytestmark = pytest.mark.waiting


class IdleRelay:
    """Keeps the connections that are parked, and closes all others."""

    def __init__(self):
        self._server = socket.create_server(("127.0.0.1", free_port()))
        self.address = "{}:{}".format(*self._server.getsockname())
        self.parked, self.island = [], None
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._greet(self._server.accept()[0])

    def _greet(self, connection):
        size = proxy.PREAMBLE.size + proxy.GREETING.size
        with contextlib.suppress(OSError):
            connection.sendall(proxy.PREAMBLE.pack(b"ZBND", proxy.VERSION, 0, 0))
            if len(said := connection.recv(size, socket.MSG_WAITALL)) == size:
                purpose, *_, island = proxy.GREETING.unpack(said[proxy.PREAMBLE.size :])
                if purpose == proxy.PARK:
                    self.island = island
                    return self.parked.append(connection)
        connection.close()

    def dial_through(self, connection):
        fields = (proxy.ROUND, 0, 0, proxy.VERSION, proxy.VERSION, 7, self.island)
        preamble = proxy.PREAMBLE.pack(b"ZBND", proxy.VERSION, 0, 0)
        connection.sendall(b"\0" + preamble + proxy.GREETING.pack(*fields))

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        for each in (self._server, *self.parked):
            each.close()


def closed(connections):
    """Nothing is sent on a parked connection, so one that can be read has been closed."""
    return select.select(connections, [], [], 0)[0]


@pytest.fixture
def run(cluster):
    """Two islands linked through the coordinator. One is also parked at the idle relay."""
    coordinator = sites.serve(cluster.launch("coordinator"))
    with contextlib.closing(IdleRelay()) as spare:
        seeds = f"{cluster.address},{spare.address}"
        islands = cluster.islands("ab", coordinator=seeds, advertise="none", heartbeat_timeout=30)
        sites.train(islands, rounds=1)
        eventually(lambda: spare.parked, "a connection to be parked")
        time.sleep(0.6)  # One that has only just been parked is trusted.
        yield coordinator, spare


def test_the_loss_of_a_relayed_connection_renews_the_parking_at_other_relays(run):
    coordinator, spare = run
    old, count = spare.parked[-1], len(spare.parked)
    coordinator.kill()
    eventually(lambda: len(spare.parked) > count, "a new connection")
    assert not closed([old]), "it was only replaced at the end of its life"
    eventually(lambda: closed([old]), "the old one to be given up")


def test_the_loss_of_a_parked_connection_renews_the_rest_at_its_relay(run):
    _, spare = run
    count = len(spare.parked)
    spare.dial_through(spare.parked[-1])
    eventually(lambda: len(spare.parked) >= count + 8, "those that a relay in demand gets")
    time.sleep(2.1)  # From here on one would be enough.
    *rest, lost = spare.parked[-8:]
    count = len(spare.parked)
    lost.close()
    eventually(lambda: len(spare.parked) > count, "a new connection")
    assert not closed(rest), "they were only replaced at the end of their lives"
    eventually(lambda: len(closed(rest)) == len(rest), "the old ones to be given up")
