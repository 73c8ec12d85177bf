"""What must hold for every stack. Its script has no word of zeroband in it."""

import contextlib
import dataclasses
import functools
import itertools
import json

import pytest
import torch

from tests.stacks import stacks
from tests.stacks.jobs import SCRIPTS, Job, Launcher
from tests.stacks.scripts.tiny import SAVE_EVERY, STEPS
from tests.support.cluster import free_port
from zeroband_ext import _core

pytestmark = pytest.mark.stacks

# The first checkpoint is in the middle of a period, and so is the last step.
SYNC_EVERY = 4


class Run:
    def __init__(self, stack, launcher, folder, assets):
        self.stack, self._launcher, self._folder = stack, launcher, folder
        (folder / "assets").symlink_to(assets)
        self._address = f"127.0.0.1:{free_port()}"
        self._jobs = []

    def start(self, name, hold_after=None, min_islands=2):
        """Returns once the island is admitted, so that indices go by the order of the calls."""
        settings = {
            "island": name,
            "coordinator": self._address,
            "sync_every": SYNC_EVERY,
            "min_islands": min_islands,
            "total_steps": None if self.stack.saved else STEPS,
        }
        out, folder = self._folder / name, self._folder / f"{name}-{len(self._jobs)}"
        words = self.stack.words(out)
        job = Job(self._launcher, words, self.stack.ranks, folder, out, settings, hold_after)
        self._jobs.append(job)
        job.wait(lambda: self._role_of(name) is not None, "its admission")
        return job

    def _role_of(self, name):
        """From the coordinator. `zeroband status` does not show when a newcomer is ready."""
        try:
            answer = _core.request_status(
                self._address, "", _core.Access([], "", False, _core.HttpProxy("", "", [])), 5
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


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    stacks.write_assets(folder)
    return folder


@pytest.fixture(scope="module")
def run_of(request, assets, tmp_path_factory):
    """All the chosen stacks are imported at once, beside the first tests."""
    cases = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    families = {case["new_run"].family for case in cases if "new_run" in case}
    launchers = {family: Launcher(family) for family in families}

    def make(stack):
        if stack.family not in launchers:
            launchers[stack.family] = Launcher(stack.family)
        return Run(stack, launchers[stack.family], tmp_path_factory.mktemp(stack.name), assets)

    yield make
    for launcher in launchers.values():
        launcher.close()


@pytest.fixture(scope="module", params=stacks.ALL)
def new_run(request, run_of):
    return functools.partial(run_of, request.param)


@pytest.fixture
def run(new_run):
    made = new_run()
    yield made
    made.close()


@pytest.fixture(scope="module")
def unbroken(new_run):
    run = new_run()
    try:
        a, b = run.start("a"), run.start("b")
        a.finish(), b.finish()
    finally:
        run.close()
    return run.stack, a, b


def assert_equal(ours, theirs):
    assert ours and all(each.isfinite().all() for each in ours.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_one_end(stack, a, b):
    a.finish(), b.finish()
    assert_equal(a.weights(), b.weights())
    if stack.saved:
        (step_a, saved_a), (step_b, saved_b) = stack.saved(a.out), stack.saved(b.out)
        assert step_a == step_b == STEPS
        assert_equal(saved_a, saved_b)


def assert_warned_only_of_idle_steps(stack, late):
    """A late island's script outlasts the run, unless its count can be moved to the end."""
    assert len(late.warnings) == (0 if stack.saved else 1), late.warnings
    assert all("further optimizer steps leave the final model" in each for each in late.warnings)


def test_no_script_names_zeroband():
    sources = [each.read_text().lower() for each in SCRIPTS.glob("*.py")]
    assert sources and not any("zeroband" in source for source in sources)


def test_islands_end_with_equal_weights(unbroken):
    stack, a, b = unbroken
    assert_one_end(stack, a, b)
    for job in (a, b):
        assert f"summary: {-(-STEPS // SYNC_EVERY)} rounds and {STEPS} steps" in job.log
        assert not job.warnings


def test_islands_and_their_data_parallel_ranks_see_other_batches_from_the_first(unbroken):
    stack, a, b = unbroken
    streams = []
    for job in (a, b):
        ranks = job.batches()
        for rank, batches in enumerate(ranks):
            assert len(batches) == STEPS
            assert batches == ranks[rank - rank % stack.tensor_parallel]
        streams += ranks[:: stack.tensor_parallel]
        assert "SAME DATA" not in job.log
    for ours, theirs in itertools.combinations(streams, 2):
        assert all(x != y for x, y in zip(ours, theirs, strict=True))


def test_a_resume_in_the_middle_of_a_period_is_exact(unbroken, run):
    if not run.stack.resumes_exactly:
        pytest.skip("the stack's own resume is not exact with this torch")
    first_lives = [run.start(name, hold_after=SAVE_EVERY + 1) for name in "ab"]
    for job in first_lives:
        job.wait_until_held()
    for job in first_lives:
        job.kill()
    b, a = run.start("b"), run.start("a")  # Only their checkpoints give them their indices back.
    assert_one_end(run.stack, a, b)
    for resumed, whole in zip((a, b), unbroken[1:], strict=True):
        assert resumed.batches() == [batches[SAVE_EVERY:] for batches in whole.batches()]
        assert_equal(resumed.weights(), whole.weights())
        assert not resumed.warnings


def test_a_new_island_joins_a_live_run(run):
    a = run.start("a", hold_after=SYNC_EVERY + 1, min_islands=1)
    a.wait_until_held()
    b = run.let_in("b", a)
    assert_one_end(run.stack, a, b)
    assert "with a, b: " in a.log
    assert not a.warnings
    assert_warned_only_of_idle_steps(run.stack, b)


def test_an_island_that_is_killed_and_restarted_ends_with_the_other(run):
    a = run.start("a", hold_after=3 * SYNC_EVERY + 1)
    b = run.start("b", hold_after=SAVE_EVERY + 1)
    b.wait_until_held()
    b.kill()
    a.wait_until_held()
    alone = len(a.log)
    restarted = run.let_in("b", a)
    assert_one_end(run.stack, a, restarted)
    assert restarted.batches()[0][0] == b.batches()[0][SAVE_EVERY]
    assert "with a, b: " in a.log[alone:]
    assert_warned_only_of_idle_steps(run.stack, restarted)


def test_megatron_resumes_its_outer_state_on_fewer_ranks(run_of):
    with contextlib.closing(run_of(stacks.Stack("megatron", "megatron"))) as run:
        first = run.start("a", hold_after=SAVE_EVERY + 1, min_islands=1)
        first.wait_until_held()
        first.kill()
        run.stack = dataclasses.replace(run.stack, ranks=1)
        resumed = run.start("a", min_islands=1)
        resumed.finish()
    assert f"resumed at round 1, step {SAVE_EVERY}" in resumed.log
    assert not resumed.warnings


@pytest.mark.parametrize("optimizer", ["distributed", "plain"])
def test_megatron_says_that_a_sharded_checkpoint_has_no_outer_state(run_of, optimizer):
    stack = stacks.Stack(f"sharded_{optimizer}", "megatron", ranks=1)
    with contextlib.closing(run_of(stack)) as run:
        job = run.start("a", min_islands=1)
        job.finish()
    (warning,) = job.warnings
    assert "sharded checkpoints cannot hold the outer state" in warning
