"""A run has one end and one final model, and says when a save is not that model."""

import time

import pytest
import torch

from tests.support import linear, reference, toy
from tests.support.checkpointing import Pickled, resume, save
from tests.support.cluster import RankError, together
from tests.support.script import Script

TOTAL = 30
MODES = [{}, {"sync_every": 6, "fragments": 2, "overlap": 1}, {"mode": "ddp"}, {"mode": "dpu"}]


def to_the_end(script, seconds=0, total=TOTAL):
    while script.steps < total:
        time.sleep(seconds)
        script.step()
    status = script.status()
    return script.weights(), status.finished, status.global_step


@pytest.mark.heavy
@pytest.mark.parametrize("settings", MODES)
def test_an_island_that_restarts_from_its_checkpoint_ends_with_the_others(cluster, settings):
    def until_joined(script):
        while "b (no steps)" not in script.last_round():
            time.sleep(0.05)
            script.step()

    total = 400
    cluster.settings |= {"total_steps": total, "log": "debug", **settings}
    a, b = islands = cluster.islands("ab")
    together(islands, Script.build)
    together(islands, Script.train, 4)
    b.do(save, Pickled(), cluster.folder)
    assert not a.do(Script.status).finished
    b.kill()
    a.do(Script.train, 20)
    b = cluster.island("b")
    b.start(Script.build)
    b.do(resume, Pickled(), cluster.folder, 4)
    late = b.start(to_the_end, total=total)
    a.start(until_joined)
    first = a.do(to_the_end, total=total)
    toy.assert_identical(first[0], late.result()[0])
    assert first[1:] == late.result()[1:] == (True, total)
    assert any("further optimizer steps leave the final model" in each for each in b.warnings)
    together([a, b], Script.leave)
    assert "never shared" not in a.log + b.log


@pytest.mark.parametrize("streaming", [{}, {"fragments": 2, "overlap": 1}])
def test_a_slower_island_ends_with_the_faster(cluster, streaming):
    a, b = islands = cluster.islands("ab", sync_every="100ms", total_steps=TOTAL, **streaming)
    together(islands, Script.build)
    slow = b.start(to_the_end, 0.03)
    fast = a.do(to_the_end, 0.005)
    toy.assert_identical(fast[0], slow.result()[0])
    assert fast[1] and slow.result()[1]


def finished_alone(cluster, **settings):
    cluster.settings |= {"total_steps": 9, "heartbeat_timeout": 1, **settings}
    a, b = islands = cluster.islands("ab")
    together(islands, Script.build)
    together(islands, Script.train, 4)
    b.do(save, Pickled(), cluster.folder)
    b.kill()
    return a, a.do(Script.train, 5)


def come_back(cluster, **settings):
    b = cluster.island("b", **settings)
    b.start(Script.build, seed=3)
    b.do(resume, Pickled(), cluster.folder, 4)
    return b


def test_an_island_that_comes_back_after_the_end_gets_the_model_from_one_that_stays(cluster):
    a, final = finished_alone(cluster)
    b = come_back(cluster)
    leaving = a.start(Script.leave)
    a.await_log("staying until b has fetched the final model")
    weights, finished, _ = b.do(to_the_end, total=9)
    leaving.result()
    toy.assert_identical(weights, final)
    toy.assert_close(final, reference.diloco(["ab", "a", "a"]))
    assert finished


@pytest.mark.parametrize("knows_from", ["the coordinator", "the holder"])
def test_with_no_holder_left_it_stops_and_says_so(cluster, knows_from):
    if knows_from == "the coordinator":
        cluster.coordinator()
    a, _ = finished_alone(cluster)
    if knows_from == "the coordinator":
        a.do(Script.leave)
    b = come_back(cluster, min_islands=1)
    a.kill()
    with pytest.raises(RankError, match="the run has ended, at step 9, and no island that has its"):
        b.do(Script.step)


def test_with_nobody_to_ask_it_says_what_may_have_happened(cluster):
    a, _ = finished_alone(cluster)
    a.do(Script.leave)
    with pytest.raises(RankError, match=r"MIN_ISLANDS.*If the run has ended meanwhile"):
        come_back(cluster, round_timeout=1).do(Script.step)
    cluster.kill_all()
    b = come_back(cluster, min_islands=1)
    b.do(to_the_end, total=9)
    assert any("has met none of them" in each for each in b.warnings)


@pytest.mark.parametrize(("total", "rounds"), [(6, 2), (9, 3)])
def test_a_finished_run_resumes_as_finished_unless_its_total_is_raised(cluster, total, rounds):
    islands = cluster.islands("ab", total_steps=6)
    together(islands, Script.build)
    together(islands, Script.train, 6)
    together(islands, save, Pickled(), cluster.folder)
    cluster.kill_all()
    islands = cluster.islands("ab", total_steps=total)
    together(islands, Script.build)
    together(islands, resume, Pickled(), cluster.folder, 6)
    for weights in together(islands, Script.train, 3):
        toy.assert_close(weights, reference.diloco(["ab"] * rounds))


def test_an_island_with_a_larger_total_trains_on_and_is_warned(cluster):
    a, b = islands = cluster.island("a", total_steps=3), cluster.island("b", total_steps=6)
    together(islands, Script.build)
    together(islands, Script.train, 3)
    a.do(Script.leave)
    toy.assert_close(b.do(Script.train, 3), reference.diloco(["ab", "b"]))
    assert any("another island has ended the run at step 3" in each for each in b.warnings)


@pytest.mark.parametrize(
    ("total", "warning"),
    [(7, None), (8, "last save, at step 7.*TOTAL_STEPS=7"), (None, "TOTAL_STEPS=7")],
)
def test_advice_is_for_the_weights_that_were_saved(cluster, total, warning):
    """As nanoGPT does, the script saves and then takes one more step."""

    def train(script):
        model = linear.Model()
        optimizer = linear.sgd(model.parameters())
        linear.train(model, optimizer, script.name, 7)
        saved = {name: each.clone() for name, each in model.state_dict().items()}
        linear.train(model, optimizer, script.name, range(7, 8))
        script.leave()
        return saved

    islands = cluster.islands("ab", total_steps=total)
    a, b = together(islands, train)
    assert torch.equal(a["first"], b["first"]) == (warning is None)
    assert len(islands[0].warnings) == (warning is not None)
    assert warning is None or islands[0].await_log(warning)


def test_a_save_of_other_weights_after_the_end_is_warned_of(cluster):
    def train(script):
        script.build()
        best = script.train(2)
        script.train(1)
        script.model.load_state_dict(best)
        script.model.state_dict()

    a, _ = islands = cluster.islands("ab", total_steps=3)
    together(islands, train)
    assert len(a.warnings) == 1 and "was changed after the last round" in a.warnings[0]
