"""The kept checkpoints of every format resume exactly. tests/checkpoints/make.py made them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.checkpoints import make
from tests.support.cluster import Cluster, free_port

KEPT = Path(make.__file__).parent
CASES = sorted(file.parent for file in KEPT.glob("[0-9]*/*/final.json"))


@pytest.fixture(scope="module")
def islands(tmp_path_factory):
    """Two processes, which start a new run for each test."""
    cluster = Cluster(tmp_path_factory.mktemp("formats"))
    cluster.settings = {}
    yield [cluster.launch(name) for name in make.ISLANDS]
    cluster.close()


def resume(script, coordinator, folder, method):
    return make.resume(script.name, coordinator, folder, method)


@pytest.mark.parametrize("method", make.METHODS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}-{case.name}")
def test_a_kept_checkpoint_resumes_exactly(islands, tmp_path, case, method):
    folder = shutil.copytree(case, tmp_path / case.name)
    coordinator = f"127.0.0.1:{free_port()}"
    earlier = [len(island.warnings) for island in islands]
    pending = {each.name: each.start(resume, coordinator, folder, method) for each in islands}
    try:
        ends = {name: each.result() for name, each in pending.items()}
    finally:
        for island in islands:  # What is left of a failed run must not fail the next test.
            while island.queue:
                island.queue.pop(0).collect(None)
    assert ends == json.loads((case / "final.json").read_text())
    assert not any(each.warnings[count:] for each, count in zip(islands, earlier, strict=True))


def test_every_format_has_the_cases_of_the_first():
    formats = {folder.name for folder in KEPT.glob("[0-9]*")}
    assert "1" in formats
    for number in formats:
        names = {case.name for case in CASES if case.parent.name == number}
        assert names >= {"diloco", "diloco-in-flight", "ddp", "dpu"}, number
