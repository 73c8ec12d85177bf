"""Trained work is never replaced by less, unless the user says so."""

import time

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support import layouts, reference, toy
from tests.support.checkpointing import Pickled, resume, save
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script
from tests.support.story import BALLAST, check, on_hosts, start, until_round_of


def restart(island, folder):
    island.start(Script.build, seed=7, ballast=BALLAST)
    island.start(resume, Pickled(), folder, 0)
    return island.start(Script.sync)


def outage_after_three_rounds(cluster):
    islands = start(cluster, "ab")
    together(islands, Script.rounds, 2)
    islands[0].do(save, Pickled(), cluster.folder)
    cluster.kill_all()


def test_a_checkpoint_replaces_a_run_that_fresh_islands_began_before_it_came(cluster):
    outage_after_three_rounds(cluster)
    b, c = fresh = cluster.islands("bc")
    together(fresh, Script.join, seed=3, ballast=BALLAST)
    together(fresh, Script.rounds)
    a = cluster.island("a")
    restart(a, cluster.folder).result()
    weights = together([a, b, c], Script.rounds_until, 5)
    toy.assert_identical(*weights)
    history = ["".join(sorted(a.contributors()[number])) for number in (4, 5)]
    reference.assert_diloco(weights[0], ["ab"] * 3 + history)
    b.await_log(r"WARNING: most work wins: the state of a \(round 3, 18 island-steps\)")


def test_a_run_that_was_rolled_back_refuses_the_later_checkpoint(cluster):
    outage_after_three_rounds(cluster)
    cluster.settings["run"] = "again"
    fresh = start(cluster, "bc")
    with pytest.raises(RankError, match="saved under another ZEROBAND_RUN"):
        restart(cluster.island("a"), cluster.folder).result()
    together(fresh, Script.rounds)
    check(fresh, ["bc"] * 2)


@pytest.mark.parametrize("fate", ["killed", "finishes"])
def test_the_only_holder_goes_while_newcomers_fetch(cluster, network, fate):
    site = on_hosts(cluster, network)
    a = site("a", min_islands=1)
    a.start(Script.join, ballast=BALLAST)
    a.start(Script.rounds, 2)
    a.do(save, Pickled(), cluster.folder)
    network.link(1, megabits=20)
    b, c = newcomers = [site(name, min_islands=2) for name in "bc"]
    for island in newcomers:
        island.start(Script.join, seed=3, ballast=BALLAST)
    eventually(lambda: a.do(Script.status).bytes_sent > BALLAST, "the downloads to begin")
    if fate == "finishes":
        a.do(Script.leave)
    else:
        a.kill()
        b.await_log(
            "WARNING: not starting afresh, but waiting for an island with the run's trained"
        )
        network.link(1, megabits=1000)
        restart(a := site("a"), cluster.folder).result()
        a.do(Script.leave)
    last = together(newcomers, until_round_of, "bc")[0]
    logged = b.contributors() | c.contributors()
    history = ["".join(sorted(logged.get(number, ""))) for number in range(3, last + 1)]
    reference.assert_diloco(b.do(Script.weights), ["a", "a", *filter(None, history)], b.codec)


def test_newcomers_that_have_heard_of_trained_work_stop_rather_than_start_afresh(cluster):
    (a,) = start(cluster, "a", round_timeout=2)
    newcomers = cluster.islands("bc")
    a.kill()
    for island in newcomers:
        island.start(Script.join, ballast=BALLAST)
    for island in newcomers:
        with pytest.raises(RankError, match=r"trained state \(round 1, .*from a checkpoint"):
            island.queue[-1].result()


def _by_load_state_dict(model, path):
    model.load_state_dict(torch.load(path / "weights.pt"))


def _by_hand(model, path):
    with torch.no_grad():
        for name, values in torch.load(path / "weights.pt").items():
            model.get_parameter(name).copy_(values)


def _in_place(model, path):
    dcp.load(model.state_dict(), checkpoint_id=path / "weights", no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("load", "mode"), [(_by_load_state_dict, "ddp"), (_by_hand, "diloco"), (_in_place, "diloco")]
)
def test_loaded_weights_beat_fresh_ones(cluster, load, mode):
    trained = toy.model(seed=8).state_dict()
    torch.save(trained, cluster.folder / "weights.pt")
    dcp.save(trained, checkpoint_id=cluster.folder / "weights", no_dist=True)
    _, b = islands = cluster.islands("ab", mode=mode)
    together(islands, Script.build, inner=lambda parameters: torch.optim.SGD(parameters, lr=0))
    b.do(lambda script, path: load(script.model, path), cluster.folder)
    toy.assert_identical(trained, *together(islands, Script.train, 1))


def _from_arrays(path, found):
    model = toy.model()
    for name, values in numpy.load(path / "arrays.npz").items() if found else ():
        model.get_parameter(name).data.copy_(torch.from_numpy(values))
    return model


def _whole_or_fresh_with_a_copy(path, found):
    if found:
        return torch.load(path / "module.pt", weights_only=False)
    average, model = toy.model(1), toy.model()
    average.load_state_dict(model.state_dict())
    return model


@pytest.mark.parametrize(
    ("make", "ranks", "layout", "dtype"),
    [
        (_from_arrays, 2, layouts.fsdp2, torch.bfloat16),
        (_whole_or_fresh_with_a_copy, 1, layouts.plain, torch.float32),
    ],
    ids=["arrays", "pickled-module"],
)
def test_loaded_weights_are_known_by_their_values(cluster, make, ranks, layout, dtype):
    trained = toy.model(seed=8).to(dtype)
    arrays = {name: each.float().numpy() for name, each in trained.state_dict().items()}
    numpy.savez(cluster.folder / "arrays.npz", **arrays)
    torch.save(trained, cluster.folder / "module.pt")

    def join(script, path):
        script.model, _ = layout(make(path, found=script.name == "b").to(dtype))
        script.optimizer = toy.sgd(script.model.parameters())
        script.sync()
        return script.weights()

    islands = cluster.islands("ab", ranks)
    toy.assert_identical(trained.state_dict(), *together(islands, join, cluster.folder))
    assert not any(island.warnings for island in islands)


@pytest.mark.parametrize("same_base", [False, True])
def test_an_island_warns_if_other_loaded_weights_replace_its_own(cluster, same_base):
    def join(script, path):
        script.build(seed=ord(script.name))
        script.model.load_state_dict(torch.load(path / script.name), strict=False)
        script.sync()

    for name, seed in (("a", 8), ("b", 8 if same_base else 9)):
        weights = toy.model(seed).state_dict()
        torch.save(
            {k: v + seed for k, v in weights.items() if "head" not in k}, cluster.folder / name
        )
    a, b = islands = cluster.islands("ab")
    together(islands, join, cluster.folder)
    assert not a.warnings and len(b.warnings) == (0 if same_base else 1)
    assert same_base or "replaced by other ones, which a has loaded" in b.warnings[0]


def test_weights_that_are_loaded_too_late_give_way_with_a_warning(cluster):
    (a,) = start(cluster, "a")
    b = cluster.island("b")
    b.start(Script.build, ballast=BALLAST)
    b.start(lambda script: script.model.load_state_dict(toy.model(8, BALLAST).state_dict()) is None)
    b.start(Script.sync)
    a.do(Script.until_joined_by, "b")
    check([a, b])
    assert "the weights that this script has loaded are replaced" in b.warnings[0]


@pytest.mark.parametrize("mode", ["diloco", "ddp"])
def test_a_lone_island_that_outruns_the_majority_does_not_beat_it(cluster, network, mode):
    def slowly(script, steps):
        for _ in range(steps):
            script.step(script.status().global_step)
            time.sleep(0.2)

    site = on_hosts(cluster, network, mode=mode, min_islands=3, heartbeat_timeout=1, log="debug")
    a, b, c = islands = [site(name) for name in "abc"]
    together(islands, Script.build)
    together(islands, Script.train, 3)
    network.split([1, 2], [3])
    c.start(Script.rounds, 30)
    together([a, b], slowly, 9)
    assert c.do(Script.status).global_step > 2 * a.do(Script.status).global_step
    network.heal()
    c.start(until_round_of, "abc", pause=0.1)
    together([a, b], until_round_of, "abc", pause=0.1)
    toy.assert_identical(*together(islands, Script.weights))
    rounds = a.contributors()
    assert sorted(rounds) == list(range(1, len(rounds) + 1))
    assert "the state of c" not in a.log + c.log


def test_a_loaded_layer_beats_a_fresh_one_when_it_is_thawed(cluster):
    def train(script):
        script.build(inner=lambda parameters: torch.optim.SGD(parameters, lr=0))
        if script.name == "b":
            script.model.load_state_dict(toy.model(8).state_dict())
        script.model.first.requires_grad_(False)
        script.train(6)
        script.model.first.requires_grad_(True)
        return script.train(6)

    toy.assert_identical(toy.model(8).state_dict(), *together(cluster.islands("ab"), train))


def test_a_rollback_outlasts_an_outage(cluster):
    a, c = islands = start(cluster, "ac")
    a.do(save, Pickled(), cluster.folder)
    together(islands, Script.rounds, 4)
    c.do(save, Pickled(), cluster.folder)
    cluster.kill_all()
    cluster.settings["run"] = "again"
    (a,) = cluster.islands("a")
    restart(a, cluster.folder)
    weights = a.do(Script.rounds)
    a.do(save, Pickled(), cluster.folder)
    cluster.kill_all()
    a, c = cluster.islands("ac")
    resumed = restart(a, cluster.folder)
    with pytest.raises(RankError, match="saved under another ZEROBAND_RUN"):
        restart(c, cluster.folder).result()
    cluster.island("b").start(Script.join, ballast=BALLAST)
    resumed.result()
    toy.assert_identical(weights, a.do(Script.weights))


def test_in_ddp_mode_a_fresh_islands_schedule_does_not_drive_a_resumed_model(cluster):
    _, b = islands = cluster.islands("ab", mode="ddp")
    together(islands, Script.build)
    weights = together(islands, Script.train, 3)[1]
    b.do(lambda script: script.optimizer.param_groups[0].update(lr=0))
    b.do(save, Pickled(), cluster.folder)
    cluster.kill_all()
    _, b = islands = cluster.islands("ab", mode="ddp")
    together(islands, Script.build)
    b.do(resume, Pickled(), cluster.folder, 3)
    toy.assert_identical(weights, *together(islands, Script.train, 3))
