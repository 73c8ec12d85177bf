"""The stacks' own learning-rate schedulers follow the run."""

import pytest

from tests.support.lagging import POSITIONS, TOTAL, Island

pytestmark = pytest.mark.stacks


def deepspeed(optimizer):
    schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
    scheduler = schedules.WarmupDecayLR(optimizer, TOTAL, 0, 1, 20)
    return lambda: scheduler.step()


def megatron(optimizer):
    module = pytest.importorskip("megatron.core.optimizer_param_scheduler")
    scheduler = module.OptimizerParamScheduler(
        optimizer, 0, 1, 0, 8 * 20, 8 * TOTAL, "cosine", 0, 0, 8 * TOTAL, "constant"
    )
    return lambda: scheduler.step(increment=8)


@pytest.mark.parametrize("position", POSITIONS.values(), ids=POSITIONS)
@pytest.mark.parametrize("make", [deepspeed, megatron])
def test_a_stacks_scheduler_follows_the_run(monkeypatch, make, position):
    def rates_at(position):
        island = Island(monkeypatch, position)
        step = make(island.optimizer)
        return island.rates(lambda _: step())

    leader, own = rates_at(lambda step: step), rates_at(position)
    assert own[9:] == pytest.approx([leader[min(position(n), TOTAL) - 1] for n in range(10, 201)])
