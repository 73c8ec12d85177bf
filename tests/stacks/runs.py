"""A run of islands that all use one stack, and what must hold at its end."""

import json

import torch

from tests.stacks.jobs import Job
from tests.stacks.scripts.tiny import STEPS
from tests.support.cluster import free_port
from zeroband_ext import _core

# The first checkpoint is in the middle of a period, and so is the last step.
SYNC_EVERY = 4


class Run:
    def __init__(self, stack, launcher, folder, assets):
        self.stack, self._launcher, self._folder = stack, launcher, folder
        (folder / "assets").symlink_to(assets)
        self.address = f"127.0.0.1:{free_port()}"
        self._jobs = []
        self.steps, self.sync_every = STEPS, SYNC_EVERY

    def start(self, name, hold_after=None, min_islands=2, pause=0):
        """Returns once the island is admitted, so that indices go by the order of the calls."""
        settings = {
            "island": name,
            "coordinator": self.address,
            "sync_every": self.sync_every,
            "min_islands": min_islands,
            "total_steps": None if self.stack.saved else self.steps,
        }
        out, folder = self._folder / name, self._folder / f"{name}-{len(self._jobs)}"
        words = self.stack.words(out)
        pace = {"hold_after": hold_after, "pause": pause}
        job = Job(self._launcher, words, self.stack.ranks, folder, out, settings, self.steps, pace)
        self._jobs.append(job)
        job.wait(lambda: self._role_of(name) is not None, "its admission")
        return job

    def _role_of(self, name):
        """From the coordinator. `zeroband status` does not show when a newcomer is ready."""
        try:
            answer = _core.request_status(
                self.address, "{}", _core.Access([], "", False, _core.HttpProxy("", "", [])), 5
            )
        except _core.PeerError:
            return None
        views = [island["view"] for island in json.loads(answer)["islands"]]
        return next((view["role"] for view in views if view["name"] == name), None)

    def let_in(self, name, holder):
        """Starts an island while `holder` is held, and lets both go on once it can take part."""
        job = self.start(name, min_islands=1)
        job.wait(lambda: self._role_of(name) == "active", "it has the run's weights")
        holder.release()
        return job

    def close(self):
        for job in self._jobs:
            job.kill()
            print(f"--- {job.folder.name}\n{job.log[-5000:]}")


def assert_equal(ours, theirs):
    assert ours and all(each.isfinite().all() for each in ours.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_one_end(stack, a, b, steps=STEPS):
    a.finish(), b.finish()
    assert_equal(a.weights(), b.weights())
    if stack.saved:
        (step_a, saved_a), (step_b, saved_b) = stack.saved(a.out), stack.saved(b.out)
        assert step_a == step_b == steps
        assert_equal(saved_a, saved_b)


def assert_warnings_of_a_late_island(stack, late, resumed=False):
    """Its script outlasts the run, unless its count can be moved to the end."""
    expected = [] if stack.saved else ["further optimizer steps leave the final model"]
    if resumed and not stack.resumes_exactly:
        expected = ["checkpoint is damaged", "has taken the run's sound state", *expected]
    assert len(late.warnings) == len(expected), late.warnings
    assert all(part in each for part, each in zip(expected, late.warnings, strict=True))
