"""The kept checkpoints of every format resume exactly. tests/checkpoints/make.py made them."""

import json
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

import zeroband_ext
from tests.checkpoints import make
from tests.support.cluster import Cluster, free_port, together

KEPT = Path(make.__file__).parent
CASES = sorted(file.parent for file in KEPT.glob("[0-9]*/*/final.json"))


@pytest.fixture(scope="module")
def islands(tmp_path_factory, torch_layer):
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


def train_on(script, coordinator, path, method, **settings):
    """Saves beside the checkpoint in the middle, and goes on from that in a new run."""
    for load, save in ((path, path.with_name("again")), (path.with_name("again"), None)):
        options = zeroband_ext.Options(coordinator=coordinator, min_islands=1, **settings)
        dist.init_process_group(
            "zeroband", store=dist.HashStore(), rank=0, world_size=1, pg_options=options
        )
        own = make.Script(script.name, seed=9)
        own.load(method, load)
        own.train(0, 40)
        result = own.save(method, save) if save else own.finish()
        plan = zeroband_ext.status().plan
        dist.destroy_process_group()
    return result, plan["tune"]


@pytest.mark.parametrize("method", make.METHODS)
@pytest.mark.parametrize("number", ["1", "3"])
def test_only_a_run_from_format_1_is_fixed_with_no_settings(islands, tmp_path, number, method):
    ends = []
    for name, settings in enumerate(({}, {"tune": "fixed"}, {"tune": "auto"})):
        folder = shutil.copytree(KEPT / number / "diloco-in-flight", tmp_path / str(name))
        arguments = f"127.0.0.1:{free_port()}", folder / method / "a", method
        ends += together(islands[:1], train_on, *arguments, **settings)
    unset, fixed, auto = ends
    assert fixed[0] != auto[0] and (fixed[1], auto[1]) == ("fixed", "auto")
    assert unset == (fixed if number == "1" else auto)


def test_every_format_has_the_cases_of_the_first():
    formats = {folder.name for folder in KEPT.glob("[0-9]*")}
    assert "1" in formats
    for number in formats:
        names = {case.name for case in CASES if case.parent.name == number}
        assert names >= {"diloco", "diloco-in-flight", "ddp", "dpu"}, number
