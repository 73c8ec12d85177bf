"""The beginning and the end that stories about faults share."""

import time

from tests.support import layouts, reference, toy
from tests.support.cluster import together
from tests.support.script import Script

BALLAST = 400_000
HEARTBEAT = 2


def start(cluster, names, ranks=1, layout=layouts.plain, **settings):
    """A run that has held one round."""
    cluster.settings |= {"heartbeat_timeout": HEARTBEAT, **settings}
    islands = cluster.islands(names, ranks)
    together(islands, Script.join, layout, ballast=BALLAST)
    together(islands, Script.rounds)
    return islands


def check(survivors, rounds=None):
    """With no `rounds`, they are taken from the first survivor's log."""
    logged = survivors[0].contributors()
    history = ["".join(sorted(logged[number])) for number in range(1, len(logged) + 1)]
    assert history == (rounds or history)
    weights = together(survivors, Script.weights)
    toy.assert_identical(*weights)
    reference.assert_diloco(weights[0], history, survivors[0].codec)
    return history


def until_round_of(script, names, pause=0.02, longest=200):
    """Trains until just these islands have had steps in a round. Returns that round."""
    for _ in range(longest * 3):
        before = script.status().round
        script.step(script.status().global_step)
        if script.status().round > before and sorted(script.last_round()) == sorted(names):
            return script.status().round
        time.sleep(pause)
    raise AssertionError(f"there was no round of {names}")


def on_hosts(cluster, network, **settings):
    """Returns a function that starts an island on a host of its own: "a" on 1, and so on."""
    cluster.settings |= {
        "coordinator": "10.77.0.1:29700",
        "insecure": 1,
        "codec": "int8",
        "heartbeat_timeout": HEARTBEAT,
        **settings,
    }

    def start_island(name, ranks=1, **own):
        number = ord(name) - ord("a") + 1
        network.limit_packets(number, 4096)
        island = cluster.island(name, ranks, namespaces=[network.host(number)], **own)
        island.queue[-1].result()
        return island

    return start_island
