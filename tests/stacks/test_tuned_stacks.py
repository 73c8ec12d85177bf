"""What must hold for every stack in a run with no training setting, whose islands drift apart."""

import pytest

from tests.stacks.runs import assert_one_end, assert_warnings_of_a_late_island

pytestmark = pytest.mark.stacks

PERIOD = 30
STEPS = 5 * PERIOD


@pytest.fixture
def tuned(run):
    run.steps, run.sync_every = STEPS, None
    return run


def assert_followed_the_schedule(stack, ahead, behind):
    """Of stacks that state their total, and whose rate decays to it."""
    if stack.saved:
        assert len(behind.rates()) < STEPS - PERIOD, "it was not behind"
        assert behind.rates()[-1] <= ahead.rates()[-PERIOD] < ahead.rates()[-PERIOD - 1]


def test_a_slower_island_follows_the_schedule_and_ends_with_the_run(tuned):
    a, b = tuned.start("a", pause=0.05), tuned.start("b", pause=0.2)
    assert_one_end(tuned.stack, a, b, STEPS)
    assert "new plan" in a.log and "are lost" not in b.log
    assert_followed_the_schedule(tuned.stack, a, b)
    assert not a.warnings
    assert_warnings_of_a_late_island(tuned.stack, b)


def test_an_island_that_stands_still_and_is_then_restarted_ends_with_the_run(tuned):
    a = tuned.start("a", hold_after=3 * PERIOD + 1)
    b = tuned.start("b", hold_after=PERIOD + 1)
    a.wait_until_held()
    assert "b is late" in a.log
    b.kill()
    alone = len(a.log)
    restarted = tuned.let_in("b", a)
    assert_one_end(tuned.stack, a, restarted, STEPS)
    assert "with a, b: " in a.log[alone:]
    assert_followed_the_schedule(tuned.stack, a, restarted)
    assert_warnings_of_a_late_island(tuned.stack, restarted, resumed=True)
