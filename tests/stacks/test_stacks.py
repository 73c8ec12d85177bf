"""What must hold for every stack. Its script has no word of zeroband in it."""

import contextlib
import dataclasses
import itertools

import pytest

from tests.stacks import stacks
from tests.stacks.jobs import SCRIPTS
from tests.stacks.runs import (
    SYNC_EVERY,
    assert_equal,
    assert_one_end,
    assert_warnings_of_a_late_island,
)
from tests.stacks.scripts.tiny import SAVE_EVERY, STEPS

pytestmark = pytest.mark.stacks


@pytest.fixture(scope="module")
def unbroken(new_run):
    run = new_run()
    try:
        a, b = run.start("a"), run.start("b")
        a.finish(), b.finish()
    finally:
        run.close()
    return run.stack, a, b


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
    assert_warnings_of_a_late_island(run.stack, b)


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
    assert_warnings_of_a_late_island(run.stack, restarted, resumed=True)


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
