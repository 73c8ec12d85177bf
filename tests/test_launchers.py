"""`zeroband run`, ZEROBAND_ISLAND_SIZE and torchrun's restarts, with real torchruns."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import command, finish, read_until, variables
from zeroband_ext.cli.run import divide_gpus

pytestmark = pytest.mark.launching

JOB = Path(__file__).parent / "support" / "stock_job.py"


def reports(output):
    return [json.loads(line) for line in re.findall(r"report (.*)", output)]


def torchrun(*words, **settings):
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", "--standalone", *map(str, words)],
        env={**os.environ, **variables(settings), "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_run_fills_in_names_divides_gpus_and_passes_flags_on(tmp_path):
    words = ["--islands", 2, "--log-dir", tmp_path / "{island}", "--nproc-per-island", 2]
    words += [JOB, "--label", "out/{island}", "--backend", "gloo", "--in-pieces"]
    gpus = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    status, output = finish(command("run", *words, environment=gpus, sync_every=3))
    assert status == 0, output
    seen = sorted((each["label"], each["gpus"], each["place"]) for each in reports(output))
    assert seen == [
        (f"out/{name}", share, [rank, rank, 2])
        for name, share in (("island0", "4,5"), ("island1", "6,7"))
        for rank in (0, 1)
    ]
    assert len({str(each["weights"]) for each in reports(output)}) == 1
    assert "[island1] [zeroband] round 2 at step 6 with island0, island1" in output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["island0", "island1"]


def test_gpus_are_shared_only_when_there_are_too_few():
    assert divide_gpus("01234", 2) == ["0,1", "2,3"]
    assert divide_gpus("01", 3) == ["0", "1", "0"]


def test_a_failed_island_fails_the_command_and_the_other_finishes():
    status, output = finish(command("run", JOB, "--steps", 9, "--die-at", 4, sync_every=3))
    assert status == 1 and "island1 failed with exit status" in output
    assert "round 3 at step 9 with island0:" in output and len(reports(output)) == 1


def test_an_island_that_never_joins_fails_the_command(tmp_path):
    # It must exit with status 0, so it leaves no threads of Gloo to race the interpreter's exit.
    (script := tmp_path / "train.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.destroy_process_group()\n"
    )
    status, output = finish(command("run", "--islands", 1, script, replace=0))
    assert status == 1 and "island0 never joined the run" in output, output


def test_a_restarted_island_rejoins_and_ctrl_c_leaves_nothing_behind(tmp_path):
    words = [
        "--nproc-per-island",
        2,
        "--max-restarts",
        1,
        JOB,
        "--die-at",
        4,
        "--until",
        tmp_path / "never",
    ]
    process = command("run", *words, sync_every=3)
    try:
        read_until(process, r"\[island1\].* joined at round")
        read_until(process, r"\[island1\].* round \d+ .* with island0, island1: ")
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.send_signal(signal.SIGINT)
    assert finish(process)[0] == 130
    assert len(family) == 6
    psutil.wait_procs(family, timeout=5)
    assert not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


SLOW_SAVE = """
import pathlib, signal, sys, time
def save(*_):
    time.sleep(11)
    pathlib.Path(sys.argv[1]).touch()
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(100)
"""


def test_run_leaves_a_script_as_long_to_save_as_torchrun_does(tmp_path):
    (script := tmp_path / "job.py").write_text(SLOW_SAVE)
    process = command("run", "--islands", 1, script, tmp_path / "saved")
    read_until(process, "ready")
    process.terminate()
    assert finish(process)[0] == 128 + signal.SIGTERM and (tmp_path / "saved").exists()


def test_island_size_cuts_one_job():
    words = ["--nproc-per-node", 4, JOB, "--backend", "gloo"]
    status, output = finish(torchrun(*words, island_size=2, sync_every=3, replace=1))
    assert status == 0, output
    places = sorted(each["place"] for each in reports(output))
    assert places == [[local, local % 2, 2] for local in range(4)]
    assert len({str(each["weights"]) for each in reports(output)}) == 1
    assert "round 2 at step 6 with island0, island1" in output


def test_an_island_size_that_does_not_divide_the_job_is_named():
    status, output = finish(torchrun(JOB, "--backend", "zeroband", island_size=2))
    assert status != 0 and "it accepts a divisor of the job's 1 ranks" in output
