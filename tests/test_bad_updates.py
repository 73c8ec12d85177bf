"""With two islands a bad update is clipped, and an honest jump is not."""

import pytest
import torch

from tests.support import reference, toy
from tests.support.cluster import together
from tests.support.script import Script


def set_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate


@pytest.mark.parametrize("culprit", "ab")
def test_a_huge_finite_update_is_clipped_to_the_other_islands_norm(cluster, culprit):
    islands = {each.name: each for each in cluster.islands("ab")}
    together(islands.values(), Script.join)
    together(islands.values(), Script.rounds, 2)
    expected = reference.DiLoCo(toy.model(), "ab")
    expected.train(["ab"] * 2)
    for step in (6, 7, 8):
        rates = {name: 1e4 if (name, step) == (culprit, 8) else 0.05 for name in islands}
        for name, island in islands.items():
            island.start(lambda script, rate=rates[name]: set_rate(script.optimizer, rate))
            island.start(Script.step, step)
            set_rate(expected.inner[name], rates[name])
            expected.step(name, step)
    anchor, sent = toy.weights_of(expected.anchor), expected.sent()
    norms = {
        name: torch.cat([(anchor[k] - v).flatten() for k, v in own.items()]).double().norm().item()
        for name, own in sent.items()
    }
    scale = min(norms.values()) / norms[culprit]
    sent[culprit] = {k: anchor[k] - scale * (anchor[k] - v) for k, v in sent[culprit].items()}
    expected.round(dict.fromkeys("ab", 3), sent)
    for island in islands.values():
        expected.assert_anchor_is(island.do(Script.weights))
        island.await_log(f"WARNING: {culprit} sent an update .* clipped")


@pytest.mark.parametrize("mode", ["ddp", "dpu"])
def test_a_huge_rate_on_the_island_that_sets_the_rates_is_overruled(cluster, mode):
    def train(script):
        script.build()
        for step in range(6):
            set_rate(script.optimizer, 1e4 if script.name == "a" and step in (2, 3) else 0.05)
            script.step()
        return script.weights()

    islands = cluster.islands("ab", mode=mode)
    weights = together(islands, train)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.data_parallel(["ab"] * 6, toy.sgd, mode == "dpu"))
    for island in islands:
        (warning,) = island.warnings
        assert "the learning rate of a has jumped to 10000" in warning


def test_a_jump_of_the_rate_on_every_island_is_followed(cluster):
    def train(script):
        script.build()
        for rate in (1e-9, 0.05):
            set_rate(script.optimizer, rate)
            script.step(0)
        return script.weights()

    islands = cluster.islands("ab", mode="ddp")
    toy.assert_close(together(islands, train)[0], reference.data_parallel(["ab"], toy.sgd))
    assert not islands[0].warnings


# Each island's learning rate in each round.
SCHEDULES = {
    "warm-up": {"a": [1e-6, 1e-4, 5e-2], "b": [1e-6, 1e-4, 5e-2]},
    "one starts again": {"a": [5e-2, 1e-4, 5e-2], "b": [5e-2, 1e-4, 1e-5]},
    "one warms up late": {"a": [5e-2, 5e-2, 5e-2], "b": [5e-2, 1e-6, 5e-2]},
}


@pytest.mark.parametrize("rates", SCHEDULES.values(), ids=SCHEDULES)
def test_a_schedule_is_not_taken_for_a_bad_update(cluster, rates):
    def train(script):
        script.join()
        for rate in rates[script.name]:
            set_rate(script.optimizer, rate)
            script.rounds()
        return script.weights()

    islands = cluster.islands("ab")
    weights = together(islands, train)
    expected = reference.DiLoCo(toy.model(), "ab")
    for number in range(3):
        for name in "ab":
            set_rate(expected.inner[name], rates[name][number])
        expected.train(["ab"], first_step=3 * number)
    expected.assert_anchor_is(weights[0])
    assert "clipped" not in islands[0].log


def test_a_layer_that_one_island_thaws_is_not_taken_for_a_bad_update(cluster):
    """The ballast's update is hundreds of times that of the rest."""

    def train(script):
        script.build(ballast=50_000)
        script.model.ballast.requires_grad_(False)
        script.rounds(2)
        script.model.ballast.requires_grad_(script.name == "a")
        return script.rounds(6)

    islands = cluster.islands("ab")
    weights = together(islands, train)
    toy.assert_identical(*weights)
    assert (weights[0]["ballast"] - toy.model(0, 50_000).ballast).abs().mean() > 0.3
    assert "clipped" not in islands[0].log


def test_an_update_that_grows_gradually_is_clipped_too(cluster):
    """No round's norm is ten times the last one's."""

    def train(script):
        script.build(inner=lambda parameters: torch.optim.Adam(parameters, lr=1e-3))
        for step in range(42):
            if script.name == "a" and step >= 6:
                script.optimizer.param_groups[0]["lr"] *= 1.5
            script.step()
        return script.weights()

    _, b = islands = cluster.islands("ab")
    weights, first = together(islands, train)[1], toy.model().state_dict()
    assert max((weights[name] - first[name]).abs().max() for name in first) < 1
    assert "a sent an update" in b.warnings[0]


def test_a_huge_update_is_clipped_in_the_round_in_which_another_island_joins(cluster):
    (a,) = cluster.islands("a")
    a.do(Script.join)
    before = a.do(Script.rounds, 2)
    b = cluster.island("b")
    joining = b.start(Script.join)
    a.await_log("b joined")
    a.do(Script.train, 2)
    a.do(lambda script: set_rate(script.optimizer, 1e4))
    a.do(Script.step)
    joining.result()
    after = b.do(Script.weights)
    assert max((after[name] - before[name]).abs().max() for name in before) < 1
    b.await_log("a sent an update .* the run's largest norm so far")


@pytest.mark.parametrize(
    ("name", "value"), [("lr", torch.nan), ("lr", -1e4), ("weight_decay", 1e6), ("momentum", 1e6)]
)
def test_in_ddp_mode_rates_that_are_out_of_range_are_overruled(cluster, name, value):
    a, b = islands = cluster.islands("ab", mode="ddp")
    together(islands, Script.build)
    together(islands, Script.train, 2)
    a.do(lambda script: script.optimizer.param_groups[0].update({name: value}))
    ends = together(islands, Script.train, 2)
    toy.assert_identical(*ends)
    toy.assert_close(ends[0], reference.data_parallel(["ab"] * 4, toy.sgd))
    assert "the rates of a are out of range" in b.warnings[0]


def test_a_buffer_that_is_not_finite_stays_out_of_the_mean(cluster):
    def train(script):
        script.build()
        script.model.register_buffer("statistic", torch.zeros(2))
        script.rounds()
        script.model.statistic.fill_(torch.inf if script.name == "a" else 3)
        script.rounds()
        return script.model.statistic.tolist()

    assert together(cluster.islands("ab", buffers="shared"), train) == [[3, 3]] * 2
