"""ddp and dpu against the single-process reference."""

import signal
import time

import pytest
import torch

from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, together
from tests.support.script import Script
from zeroband_ext._session import process_state

pytestmark = pytest.mark.parametrize("mode", ["ddp", "dpu"])
STEPS = 6


@pytest.fixture(autouse=True)
def _in_mode(cluster, mode):
    cluster.settings["mode"] = mode


def check(islands, mode, steps, inner=toy.adam):
    weights = together(islands, Script.weights)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.data_parallel(steps, inner, mode == "dpu"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("layout", "ranks", "inner"),
    [
        (layouts.ddp, 2, toy.zero),
        (layouts.fsdp1_original, 3, toy.adam),
        (layouts.fsdp2, 3, toy.adam),
        (layouts.fsdp_tp, 4, toy.adam),
    ],
)
def test_sharded_islands_from_other_seeds(cluster, mode, layout, ranks, inner):
    islands = cluster.islands("ab", ranks)
    for seed, island in enumerate(islands):
        island.start(Script.build, layout, inner, seed)
    together(islands, Script.train, STEPS)
    check(islands, mode, ["a", *["ab"] * (STEPS - 1)])


def test_closures_with_accumulation_and_the_seniors_learning_rate(cluster, mode):
    def train(script):
        script.build(inner=toy.adam)
        own = script.optimizer.param_groups[0]["lr"] = 0.01 if script.name == "a" else 0.5

        def closure():
            for x, y in zip(*(each.chunk(2) for each in script.batch()), strict=True):
                (toy.loss(script.model(x), y) / 2).backward()

        for script.steps in range(STEPS):
            script.optimizer.step(closure)
            script.optimizer.zero_grad()
        assert script.optimizer.param_groups[0]["lr"] == own

    islands = cluster.islands("abc")
    together(islands, train)
    check(islands, mode, ["abc"] * STEPS)


def test_two_optimizers_share_one_round(cluster, mode):
    islands = cluster.islands("ab")
    together(islands, Script.build, inner=toy.Pair)
    together(islands, Script.train, STEPS)
    check(islands, mode, ["ab"] * STEPS, toy.sgd)
    assert islands[0].do(Script.status).round == STEPS - (mode == "dpu")


def test_fused_optimizers_under_different_loss_scales(cluster, mode):
    def train(script):
        script.build(inner=lambda each: torch.optim.AdamW(each, 0.01, eps=1e-3, fused=True))
        scaler = torch.amp.GradScaler("cpu", 2.0 ** (4 if script.name == "a" else 12))
        for step in range(STEPS):
            x, y = script.batch(step)
            spoilt = torch.inf if (script.name, step) == ("b", 2) else 1
            scaler.scale(toy.loss(script.model(x), y) * spoilt).backward()
            scaler.step(script.optimizer)
            scaler.update()
            script.optimizer.zero_grad()

    islands = cluster.islands("ab")
    together(islands, train)
    check(islands, mode, ["ab", "ab", "a", "ab", "ab", "ab"])


def test_optimizers_that_round_differently_are_named(cluster, mode):
    def build(script):
        fused = script.name == "b"
        script.build(inner=lambda each: torch.optim.AdamW(each, 0.01, fused=fused))

    islands = cluster.islands("ab")
    together(islands, build)
    # Only until the first round has landed: the next may find that they have drifted apart.
    together(islands, Script.train, 2 if mode == "dpu" else 1)
    for island in islands:
        island.await_log("compute in different ways")
        [warning] = island.warnings
        assert "(fused; unfused)" in warning


def test_survivors_go_on(cluster, mode):
    a, b, c = islands = cluster.islands("abc")
    together(islands, Script.build, inner=toy.adam)
    together(islands, Script.train, 3)
    if mode == "dpu":  # So that the round in flight has its gradient for certain.
        together(islands, lambda _: process_state.current.trainer._flight.work.wait(30) is None)
    a.kill()
    together([b, c], Script.train, 3)
    check([b, c], mode, ["abc"] * 3 + ["bc"] * 3)


@pytest.mark.heavy
def test_a_joiner_gets_the_weights_and_the_inner_state(cluster, mode):
    def until(script, number):
        while script.status().round < number:
            script.step()
        state = script.optimizer.state_dict()["state"]
        moments = [entry["exp_avg_sq"].full_tensor() for _, entry in sorted(state.items())]
        return script.weights(), moments, state[0]["step"]

    def until_joined(script):
        while not script.agree("c (no steps)" in script.last_round()):
            script.step()
            time.sleep(0.01)
        return script.status().round

    cluster.settings["log"] = "debug"
    islands = cluster.islands("ab", 2)
    together(islands, Script.build, layouts.fsdp2, toy.adam)
    together(islands, Script.train, 3)
    c = cluster.island("c", 2)
    c.start(Script.build, layouts.fsdp2, toy.adam, seed=3)
    c.start(Script.step)
    last = together(islands, until_joined)[0] + 40
    toy.assert_identical(*together([*islands, c], until, last))
    assert c.do(Script.last_round) == ["a", "b", "c"]
    assert not any(island.warnings for island in [*islands, c])


def test_weights_that_drift_apart_are_repaired(cluster, mode):
    a, _, c = islands = cluster.islands("abc")
    together(islands, Script.build, inner=toy.adam)
    together(islands, Script.train, 5)
    c.do(lambda script: script.model.head.bias.data.add_(1e-3) is None)

    def until_past_a_digest(script):
        while script.status().round < 40:
            script.step()
        return script.weights()

    toy.assert_identical(*together(islands, until_past_a_digest))
    a.await_log("the digest of c differs")


def test_a_step_that_is_interrupted_can_be_taken_again(cluster):
    a, b = islands = cluster.islands("ab", mode="ddp")
    together(islands, Script.build, inner=toy.adam)
    together(islands, Script.train, 2)
    waiting = a.start(Script.step)
    a.await_log("waiting for b")
    a.signal(signal.SIGINT)
    with pytest.raises(RankError, match="KeyboardInterrupt"):
        waiting.result()
    a.do(lambda script: script.optimizer.zero_grad())
    together(islands, Script.train, 2)
    check([a, b], "ddp", ["ab"] * 4)


def test_another_shape_is_refused(cluster, mode):
    a = cluster.island("a", min_islands=1)
    a.start(Script.build)
    a.do(Script.step)
    b = cluster.island("b", 2)
    b.start(Script.build, layouts.fsdp2)
    with pytest.raises(RankError, match="islands need one shape and device type"):
        b.do(Script.step)
