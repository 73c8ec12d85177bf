"""Islands that run a stack's script, and what they leave behind."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from tests.support.cluster import eventually, free_port, variables

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"
DEADLINE_SECONDS = 300


class Launcher:
    def __init__(self, family):
        replies, theirs = os.pipe()
        environment = {"ZEROBAND_REPLACE": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.stacks.launcher", family, str(theirs)],
            env={**os.environ, **environment, "PYTHONPATH": f"{ROOT}{os.pathsep}{SCRIPTS}"},
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            text=True,
        )
        os.close(theirs)
        self._replies = os.fdopen(replies)

    def fork(self, **request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        reply = self._replies.readline()
        assert reply, "the stack could not be imported; see docs/development.md"
        return psutil.Process(int(reply))

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._replies.close()


class Job:
    """One life of an island. Its script saves to `out`, and resumes from there if it can."""

    def __init__(self, launcher, words, ranks, folder, out, settings, steps, pace):
        self.folder, self.out, self._ranks = folder, out, range(ranks)
        folder.mkdir()
        out.mkdir(exist_ok=True)
        (folder / "log").touch()
        environment = {
            **variables(settings),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)),
            **dict.fromkeys(["GROUP_RANK", "NODE_RANK"], "0"),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "TORCHELASTIC_RUN_ID": "none",
        }
        self._processes = [
            launcher.fork(
                environment={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                words=words,
                folder=folder,
                steps=steps,
                pace=pace,
            )
            for rank in self._ranks
        ]

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def warnings(self):
        """zeroband's own, whatever format the stack gives to the log."""
        return (self.folder / "warnings").read_text().splitlines()

    def _running(self):
        return any(process.is_running() for process in self._processes)

    def _all_wrote(self, name):
        return all((self.folder / f"{name}-{rank}").exists() for rank in self._ranks)

    def wait(self, condition, what):
        def settled():
            return condition() or not self._running() or "Traceback" in self.log

        eventually(settled, what, DEADLINE_SECONDS)
        assert condition(), f"{self.folder.name} failed before {what}:\n{self.log[-6000:]}"

    def wait_until_held(self):
        self.wait(lambda: self._all_wrote("held"), "its hold")

    def release(self):
        (self.folder / "release").touch()

    def finish(self):
        self.wait(lambda: not self._running() and self._all_wrote("weights"), "its end")
        assert "Traceback" not in self.log, self.log

    def kill(self):
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not self._running(), "killed ranks to end")

    def batches(self):
        """For each rank."""
        files = [self.folder / f"batches-{rank}" for rank in self._ranks]
        return [list(map(json.loads, file.read_text().splitlines())) for file in files]

    def rates(self):
        """The learning rate of each step, on rank 0."""
        return list(map(float, (self.folder / "rates-0").read_text().split()))

    def weights(self):
        """The model's own tensors on every rank, when the script ended."""
        return {
            f"{name} on rank {rank}": values
            for rank in self._ranks
            for name, values in torch.load(self.folder / f"weights-{rank}").items()
        }
