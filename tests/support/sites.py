"""Islands and commands on the hosts of an emulated internet. Host 1 has the run's address."""

import contextlib
import io
import json
import time

from tests.support import layouts
from tests.support.cluster import together
from tests.support.script import Script
from tests.support.story import BALLAST, HEARTBEAT, check
from zeroband_ext.cli.main import main

TOKEN = "correct horse battery staple"
ADDRESS = "10.77.0.1:29700"


def run_command(_script, *words):
    """In a forked process, which starts faster than an interpreter. Returns what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(words) == 0, output.getvalue()
    return output.getvalue()


def serve(process):
    """Makes a launched process `zeroband coordinator`."""
    process.start(lambda _: main(["coordinator"]))
    process.await_log("listening")
    return process


class Sites:
    def __init__(self, cluster, network):
        self._cluster, self._network = cluster, network
        cluster.settings |= {
            "coordinator": ADDRESS,
            "token": TOKEN,
            "codec": "int8",
            "heartbeat_timeout": HEARTBEAT,
        }

    def __call__(self, name, number, ranks=1, **settings):
        namespaces = [self._network.host(number)]
        return self._cluster.island(name, ranks, namespaces=namespaces, **settings)

    def process(self, name, number, **settings):
        return self._cluster.launch(name, namespaces=[self._network.host(number)], **settings)

    def coordinator(self):
        return serve(self.process("coordinator", 1))


def routes(process, *address):
    """By the pair's names, from `zeroband status --json`."""
    survey = json.loads(process.do(run_command, "status", "--json", *address))
    ways = ("kind", "relay", "proxied")
    return {"".join(each["islands"]): {key: each[key] for key in ways} for each in survey["routes"]}


def train(islands, layout=layouts.plain, rounds=2):
    together(islands, Script.join, layout, ballast=BALLAST)
    together(islands, Script.rounds, rounds)
    check(islands, ["".join(island.name for island in islands)] * rounds)


def until_together(islands, *names):
    """Holds rounds until one has had steps of exactly these islands."""

    def go_on(script):
        script.rounds()
        while sorted(script.last_round()) != list(names):
            time.sleep(0.2)
            script.rounds()

    together(islands, go_on)
