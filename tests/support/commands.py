"""Runs the `zeroband` commands against a cluster, and keeps its islands training meanwhile."""

import contextlib
import json
import time
import urllib.request

import zeroband_ext
from tests.support.cluster import DEADLINE_SECONDS, finish

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def succeeds(cluster, *words, **settings):
    status, output = finish(cluster.command(*words, **settings))
    assert status == 0, output
    return output


def fails(cluster, *words, **settings):
    status, output = finish(cluster.command(*words, **settings))
    assert status == 1 and "Traceback" not in output, output
    return output


def survey(cluster, *address):
    return json.loads(succeeds(cluster, "status", "--json", *address))


def events(cluster, kind, *address):
    return [each for each in survey(cluster, *address)["events"] if each["kind"] == kind]


def train_until_stopped(script, pause=0.01, after_step=lambda script: None):
    """Returns the exit status."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    try:
        while script.agree(time.monotonic() < deadline):
            script.step(zeroband_ext.status().global_step)
            after_step(script)
            time.sleep(pause)
    except SystemExit as ended:
        return ended.code
    raise AssertionError("the script was never stopped")


@contextlib.contextmanager
def training(cluster, islands, pause=0.01, after_step=lambda script: None):
    """They train during the block. Then all stop at one step, which the first to notice names."""
    over, last = cluster.folder / "over", cluster.folder / "last step"
    for file in (over, last):
        file.unlink(missing_ok=True)

    def is_over(step):
        if over.exists():
            with contextlib.suppress(FileExistsError):
                last.with_name(f"last {step}").write_text(str(step + 40))
                last.hardlink_to(last.with_name(f"last {step}"))
        return last.exists() and step >= int(last.read_text() or step + 1)

    def train(script):
        while not script.agree(script.rank == 0 and is_over(script.status().global_step)):
            script.step(script.status().global_step)
            after_step(script)
            time.sleep(pause)

    pending = [island.start(train) for island in islands]
    try:
        yield
    finally:
        over.touch()
    for each in pending:
        each.result()
