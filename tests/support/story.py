"""The beginning and the end that stories about faults share."""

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
