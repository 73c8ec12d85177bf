"""The examples, as a user starts them."""

import re
from pathlib import Path

import pytest

from tests.support.cluster import command, finish

EXAMPLES = Path(__file__).parent.parent / "examples"


def losses(*words, **settings):
    status, output = finish(command("run", *words, **settings), seconds=600)
    assert status == 0 and "SAME DATA" not in output, output
    return re.findall(r"validation loss (\S+)", output)


def test_no_example_imports_zeroband():
    sources = [each.read_text() for each in EXAMPLES.glob("*.py")]
    assert sources and not any("zeroband_ext" in source for source in sources)


@pytest.mark.launching
def test_fsdp_trains_on_a_given_file():
    words = [EXAMPLES / "fsdp.py", "--steps", 60, "--data", __file__]
    first, second = losses("--nproc-per-island", 2, *words, sync_every=10)
    assert first == second and float(first) < 4


@pytest.mark.slow
@pytest.mark.parametrize(("script", "ranks"), [("ddp.py", 2), ("fsdp_tp.py", 4)])
def test_a_resume_in_the_middle_of_a_round_is_exact(tmp_path, script, ranks):
    words = ["--nproc-per-island", ranks, EXAMPLES / script, "--steps", 40]
    straight = losses(*words, sync_every=10)
    words += ["--out", tmp_path / "{island}"]
    assert losses(*words, "--stop-at", 25, sync_every=10) != straight
    assert losses(*words, sync_every=10) == straight and len(straight) == 2


@pytest.mark.slow
def test_two_islands_beat_one_in_as_many_steps():
    words = [EXAMPLES / "ddp.py", "--steps", 1200]
    (alone,) = losses("--islands", 1, *words, outer_lr=1, outer_momentum=0)
    assert float(losses("--islands", 2, *words)[0]) < float(alone)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_frameworks(framework):
    pytest.importorskip(framework)
    words = [EXAMPLES / f"with_{framework}.py", "--steps", 60]
    first, second = losses("--nproc-per-island", 2, *words, sync_every=10)
    assert first == second and float(first) < 4


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "ranks"), [([], 1), (["--lora"], 2)], ids=["full", "lora"])
def test_hugging_face_trainer_fine_tunes_and_resumes(tmp_path, flags, ranks):
    pytest.importorskip("peft")
    words = ["--nproc-per-island", ranks, EXAMPLES / "with_trainer.py", *flags, "--steps", 10]
    words += ["--out", tmp_path / "{island}"]
    first, second = losses(*words, sync_every=2)
    assert first == second
    resumed = losses(*words, "--resume", tmp_path / "{island}/checkpoint-5", sync_every=2)
    assert resumed == [first, first]
