"""Releases that speak other versions of the protocol, and traffic that must not wait for other."""

import contextlib
import json
import socket
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from tests.support import proxy, toy
from tests.support.cluster import RankError, eventually, together
from tests.support.proxy import VERSION
from tests.support.script import Script
from tests.support.story import BALLAST, check
from zeroband_ext import _core, global_group

RELEASED_PREAMBLE = b"ZBND\x01\x00\x00\x00"


def _with_unknown_fields(value):
    if isinstance(value, list):
        return [_with_unknown_fields(each) for each in value]
    if not isinstance(value, dict):
        return value
    known = {key: _with_unknown_fields(each) for key, each in value.items()}
    return {"novelty": {"of": ["a later release", 4]}, **known}


class LaterRelease(proxy.Proxy):
    """Makes each end look to the other like a release that also speaks the next version."""

    def __init__(self, target):
        self.seen = Counter()
        super().__init__(target)

    def on_preamble(self, fields):
        return (*fields[:3], 1)

    def on_greeting(self, fields):
        return (*fields[:4], VERSION + 1, *fields[5:])

    def on_frame(self, purpose, kind, fields, payload, send):
        self.seen[purpose] += 1
        if kind != proxy.PING:
            send(proxy.frame(77, b"a frame of a later release"))
        if kind == proxy.MESSAGE:
            [(tag, body)] = json.loads(payload).items()
            self.seen[tag] += 1
            if tag == "hello":
                body["profile"]["versions"] = {"oldest": VERSION, "newest": VERSION + 1}
            send(proxy.frame(kind, b'{"relay_offer": {"port": 1}}'))
            payload = json.dumps({tag: _with_unknown_fields(body)}).encode()
        send(proxy.frame(kind, payload, fields))


def test_a_run_of_mixed_versions_commits(cluster):
    with contextlib.closing(LaterRelease(cluster.address)) as between:
        islands = proxy.islands_through(between, cluster)
        islands[0].start(Script.join, ballast=BALLAST)
        islands[1].do(Script.join, ballast=BALLAST, seed=1)
        together(islands, Script.rounds, 2)
        check(islands, ["ab"] * 2)
        status = json.loads(
            _core.request_status(
                between.address, "{}", _core.Access([], "", False, _core.HttpProxy("", "", [])), 30
            )
        )
    assert status["protocol"] == VERSION
    assert all(between.seen[each] for each in ("hello", "report", "view", "outcome", proxy.ROUND))
    assert not any(island.warnings for island in islands)


class Notes(proxy.Proxy):
    def __init__(self, target):
        self.seen = []
        super().__init__(target)

    def on_frame(self, purpose, kind, fields, payload, send):
        if kind == proxy.MESSAGE:
            self.seen.append(json.loads(payload).get("report", {}).get("operation", {}).get("note"))
        send(proxy.frame(kind, payload, fields))


def test_a_note_crosses_once_however_long_its_round_waits(cluster):
    """It has a digest of each tensor, and repeating that would fill a slow link."""
    with contextlib.closing(Notes(cluster.address)) as between:
        a, b = islands = proxy.islands_through(between, cluster, heartbeat_timeout=2)
        together(islands, Script.join)
        together(islands, Script.rounds)
        between.seen.clear()
        pending = b.start(Script.rounds)
        eventually(lambda: len([*filter(None, between.seen)]) > 2, "several reports")
        a.do(Script.rounds)
        pending.result()
        check(islands, ["ab"] * 2)
    first, *repeats = filter(None, between.seen)
    assert "digests" in first and set(repeats) == {"="}


UPGRADE = "it speaks protocol version 1 .* save a checkpoint, upgrade zeroband-ext at every site"


def test_an_island_of_the_first_release_is_refused_with_what_to_do(cluster):
    [a] = cluster.islands("a")
    host, port = cluster.address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(RELEASED_PREAMBLE)
        # That release reads the version from the same place, and names it in its own error.
        assert connection.makefile("rb").read() == b"ZBND\x07\x00\x00\x00"
    a.await_log(f"WARNING: an island was refused: {UPGRADE}")


def test_a_run_of_the_first_release_is_not_joined(cluster):
    with socket.create_server(("127.0.0.1", int(cluster.address.split(":")[1]))) as server:
        server.settimeout(30)
        pending = cluster.launch("a").start(Script.init)
        with server.accept()[0] as connection:
            connection.sendall(RELEASED_PREAMBLE)
            with pytest.raises(RankError, match=UPGRADE):
                pending.result()


class HeldRounds(proxy.Proxy):
    """Keeps the contributions of rounds back until it is told to let them go."""

    def __init__(self, target):
        self._held, self._lock = [], threading.Lock()
        super().__init__(target)

    def on_frame(self, purpose, kind, fields, payload, send):
        with self._lock:
            if self._held is not None and (purpose, kind) == (proxy.ROUND, proxy.CONTRIBUTION):
                self._held.append((send, proxy.frame(kind, payload, fields)))
                return
        send(proxy.frame(kind, payload, fields))

    def release(self):
        with self._lock:
            held, self._held = self._held, None
        for send, data in held:
            send(data)
        return len(held)


@pytest.mark.usefixtures("torch_layer")
def test_calls_do_not_wait_for_a_round_in_flight(cluster):
    def mean_of_steps(script):
        value = torch.tensor([script.steps * (1.0 if script.name == "a" else 3.0)])
        dist.all_reduce(value, dist.ReduceOp.AVG, group=global_group())
        return value.item()

    with contextlib.closing(HeldRounds(cluster.address)) as between:
        islands = proxy.islands_through(between, cluster, overlap=2)
        together(islands, Script.join)
        together(islands, Script.train, 3)
        assert together(islands, mean_of_steps) == [6, 6]
        together(islands, Script.train, 1)
        assert together(islands, mean_of_steps) == [8, 8]
        assert between.release() > 0
        together(islands, Script.train, 1)
        assert together(islands, mean_of_steps) == [10, 10]
        assert [each.round for each in together(islands, Script.status)] == [1, 1]
        together(islands, Script.sync)
        toy.assert_identical(*together(islands, Script.weights))
