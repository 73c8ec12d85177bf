"""An island that is behind the run follows the run's learning-rate schedule, or says so."""

import functools
import logging
import time

import pytest
from torch.optim import lr_scheduler as schedulers

from tests.support.cluster import together
from tests.support.lagging import POSITIONS, TOTAL, Island

# How each is made, and how often the script steps it after its step number n.
SCHEDULES = {
    "linear": (lambda o: schedulers.LambdaLR(o, lambda step: 1 - step / TOTAL), lambda n: 1),
    "one cycle": (lambda o: schedulers.OneCycleLR(o, 1, TOTAL), lambda n: 1),
    "restarts": (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 30), lambda n: 1),
    "warm-up and cosine": (
        lambda o: schedulers.SequentialLR(
            o, [schedulers.LinearLR(o, 0.1, 1, 20), schedulers.CosineAnnealingLR(o, 180)], [20]
        ),
        lambda n: 1,
    ),
    "chained": (
        lambda o: schedulers.ChainedScheduler(
            [schedulers.ExponentialLR(o, 0.99), schedulers.StepLR(o, 50)]
        ),
        lambda n: 1,
    ),
    "for each process": (lambda o: schedulers.ExponentialLR(o, 0.999), lambda n: 4),
    "for each epoch": (lambda o: schedulers.ExponentialLR(o, 0.9), lambda n: n % 5 == 0),
}


@pytest.fixture
def island_at(monkeypatch):
    return functools.partial(Island, monkeypatch)


@pytest.fixture
def warnings():
    said = []

    def note(record):
        said.extend([record.getMessage()] * (record.levelno >= logging.WARNING))

    logging.getLogger("zeroband").addFilter(note)
    yield said
    logging.getLogger("zeroband").removeFilter(note)


def rates_of(island, make, calls):
    scheduler = make(island.optimizer)
    return island.rates(lambda step: [scheduler.step() for _ in range(calls(step))])


@pytest.mark.parametrize("position", POSITIONS.values(), ids=POSITIONS)
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_scheduler_follows_the_run_and_stops_at_its_end(island_at, warnings, schedule, position):
    leader = rates_of(island_at(lambda step: step), *schedule)
    own = rates_of(island_at(position), *schedule)
    for step in range(15, TOTAL + 1, 5):
        assert own[step - 1] == pytest.approx(leader[min(position(step), TOTAL) - 1]), step
    assert not warnings


def test_without_a_total_it_goes_no_further_than_any_script_has(island_at):
    island = island_at(POSITIONS["late"], 0)
    island.lr_schedule.after_round({"contributors": [{"own_steps": 130}]})
    rates = rates_of(island, *SCHEDULES["linear"])
    assert rates[99] == pytest.approx(1 - 130 / TOTAL) and rates[-1] == 0


def test_a_scheduler_for_one_stage_is_not_stepped_beyond_its_length(island_at):
    stage = (lambda o: schedulers.OneCycleLR(o, 1, 100), lambda n: n <= 100)
    assert rates_of(island_at(POSITIONS["slow"]), *stage)[50] < 1e-3


def test_a_warm_up_that_the_script_stops_stepping_does_not_rise_on(island_at):
    warm_up = (lambda o: schedulers.LambdaLR(o, lambda step: step / 20), lambda n: n <= 20)
    assert max(rates_of(island_at(POSITIONS["late"]), *warm_up)) <= 21 / 20


def test_a_script_that_brings_its_scheduler_forward_itself_is_not_doubled(island_at):
    make, _ = SCHEDULES["linear"]
    rates = rates_of(island_at(POSITIONS["late"]), make, lambda step: 121 if step == 1 else 1)
    assert rates[:80] == pytest.approx([1 - step / TOTAL for step in range(121, 201)])


@pytest.mark.parametrize("changes", [False, True])
def test_a_rate_that_is_set_by_hand_gets_one_warning_with_the_recipe(island_at, warnings, changes):
    island = island_at(POSITIONS["slow"])
    island.rates(lambda step: island.optimizer.param_groups[0].update(lr=1 / step**changes))
    assert ["status().global_step" in each for each in warnings] == [True] * changes


def test_a_joiner_takes_the_rates_of_the_run(cluster, tmp_path):
    def build(script):
        script.build()
        script.scheduler = schedulers.LambdaLR(script.optimizer, lambda step: 1 - step / 10_000)

    def train(script, steps):
        for _ in range(steps):
            time.sleep(0.01)
            script.step()
            script.scheduler.step()
        return script.status().global_step, script.optimizer.param_groups[0]["lr"]

    def train_on(script):
        while not (tmp_path / "stop").exists():
            train(script, 1)
        script.leave()

    cluster.settings |= {"tune": "auto", "total_steps": 10_000, "min_islands": 1}
    a, b = islands = cluster.islands("ab", min_islands=1)
    together(islands, build)
    a.do(train, 40)
    a.start(train_on)
    step, rate = b.do(train, 5)
    (tmp_path / "stop").touch()
    assert step > 40 and rate == pytest.approx(0.05 * (1 - step / 10_000))
