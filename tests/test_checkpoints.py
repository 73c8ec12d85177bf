"""The outer state in a script's own checkpoints."""

from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import layouts, reference, toy
from tests.support.checkpointing import (
    Asynchronous,
    Distributed,
    Full,
    InPlace,
    Pickled,
    resume,
    save,
)
from tests.support.cluster import RankError, together
from tests.support.script import Script


def finish(script, steps):
    weights = script.train(steps)
    if hasattr(script, "saving"):
        script.saving.result()
    return weights


STREAMING = {"sync_every": 6, "fragments": 2, "overlap": 2, "codec": "int4"}
FLATTENED = Distributed(flatten_optimizer_state_dict=True)
EXACT = {
    "ddp": (layouts.ddp, 2, Pickled(), {}, {}),
    "zero": (layouts.ddp, 2, Pickled(), {"inner": toy.zero}, {}),
    "bf16": (layouts.plain, 1, Pickled(), {"dtype": torch.bfloat16}, {}),
    "fsdp2-tp": (layouts.fsdp_tp, 4, Distributed(), {}, {}),
    "sgd": (layouts.fsdp2, 2, Distributed(), {"inner": toy.sgd}, {}),
    "async": (layouts.fsdp2, 2, Asynchronous(), {}, {}),
    "flattened": (layouts.fsdp2, 2, FLATTENED, {}, {}),
    "flattened-sgd": (layouts.ddp, 1, FLATTENED, {"inner": toy.sgd}, {}),
    "full": (layouts.fsdp2, 2, Full(), {}, {}),
    "in-place": (layouts.fsdp2, 2, InPlace(), {}, {}),
    "fsdp1": (layouts.fsdp1_mesh, 2, Distributed(), {}, {}),
    "fsdp1-full": (layouts.fsdp1, 2, Full(), {}, {}),
    "fsdp1-original-bf16": (
        partial(layouts.fsdp1_mesh, use_orig_params=True),
        3,
        Distributed(),
        {"dtype": torch.bfloat16},
        {},
    ),
    "in-flight": (layouts.fsdp2, 2, Distributed(), {}, STREAMING),
    "in-flight-bf16": (layouts.ddp, 1, Pickled(), {"dtype": torch.bfloat16}, STREAMING),
    "ddp-mode": (layouts.fsdp2, 2, Distributed(), {}, {"mode": "ddp"}),
    "dpu-mode": (layouts.fsdp2, 2, Distributed(), {}, {"mode": "dpu"}),
}
QUICK = ["ddp", "zero", "bf16", "sgd", "flattened-sgd", "fsdp1", "in-flight", "in-flight-bf16"]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.heavy) for case in EXACT]
)
def test_a_resume_in_the_middle_of_a_round_is_exact(cluster, case):
    layout, ranks, method, build, settings = EXACT[case]
    build = {"inner": toy.adam, **build}
    cluster.settings |= {"codec": "int8", **settings}
    islands = cluster.islands("ab", ranks)
    together(islands, Script.build, layout, **build)
    together(islands, Script.train, 7)
    together(islands, save, method, cluster.folder)
    never_stopped = together(islands, finish, 7)
    statuses = together(islands, Script.status)
    cluster.kill_all()

    islands = cluster.islands("ba", ranks)[::-1]
    together(islands, Script.build, layout, seed=9, **build)
    together(islands, resume, method, cluster.folder, 7)
    toy.assert_identical(never_stopped, together(islands, Script.train, 7))
    for before, after in zip(statuses, together(islands, Script.status), strict=True):
        assert (after.round, after.global_step) == (before.round, before.global_step)
        assert case == "in-place" or after.island_index == before.island_index
    assert not any(island.warnings for island in islands)


def test_a_checkpoint_of_format_1_goes_on_as_the_reference_does(cluster):
    """It is from step 7, with a round in flight."""
    cluster.settings |= {"overlap": 2}
    islands = cluster.islands("ab")
    together(islands, Script.build, seed=9)
    together(islands, resume, Pickled(), Path(__file__).parent / "checkpoints/1", 7)
    expected, sent = reference.DiLoCo(toy.model(), "ab"), None
    for step in range(1, 12):
        for name in "ab":
            expected.step(name, step - 1)
        if step % 3 == 0:
            sent = expected.sent()
        elif step % 3 == 2 and sent:
            expected.round({"a": 3, "b": 3}, sent)
    for name, weights in zip("ab", together(islands, Script.train, 4), strict=True):
        toy.assert_close(weights, expected.sent()[name])
    assert not any(island.warnings for island in islands)


def saved_run(cluster, steps, method=None, layout=layouts.plain, ranks=1):
    islands = cluster.islands("ab", ranks)
    together(islands, Script.build, layout, toy.adam)
    together(islands, Script.train, steps)
    together(islands, save, method or Pickled(), cluster.folder)
    return islands


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("layout", "ranks"), [(layouts.ddp, 2), (layouts.fsdp_tp, 4), (layouts.fsdp1_mesh, 2)]
)
def test_resuming_with_another_sharding(cluster, layout, ranks):
    saved_run(cluster, 7, Distributed(), layouts.fsdp2, 3)
    cluster.kill_all()
    islands = cluster.islands("ab", ranks)
    together(islands, Script.build, layout, toy.adam, seed=9)
    together(islands, resume, Distributed(), cluster.folder, 7)
    for weights in together(islands, Script.train, 5):
        toy.assert_close(weights, reference.diloco(["ab"] * 4, toy.adam))


def test_a_new_island_starts_from_anothers_checkpoint(cluster):
    a, b = saved_run(cluster, 6)
    c = cluster.island("c")
    c.start(Script.build, inner=toy.adam, seed=9)
    c.start(resume, Pickled(), cluster.folder, 6, "a")
    c.do(Script.sync)
    weights = together([a, b, c], Script.train, 3)
    toy.assert_identical(*weights)
    assert sorted(a.contributors()[3]) == ["a", "b", "c"]
    assert len({each.island_index for each in together([a, b, c], Script.status)}) == 3


def test_the_checkpoint_with_the_most_work_wins(cluster):
    _, b = islands = saved_run(cluster, 3)
    together(islands, Script.train, 6)
    b.do(save, Pickled(), cluster.folder)
    cluster.kill_all()
    islands = cluster.islands("ab")
    together(islands, Script.build, inner=toy.adam)
    together(islands, resume, Pickled(), cluster.folder, 0)
    together(islands, Script.sync)
    for weights in together(islands, Script.weights):
        toy.assert_close(weights, reference.diloco(["ab"] * 3, toy.adam))
    assert [each.round for each in together(islands, Script.status)] == [3, 3]


def test_a_checkpoint_of_another_history_with_less_work_is_refused(cluster):
    saved_run(cluster, 6)
    cluster.kill_all()
    live = cluster.island("live", min_islands=1)
    live.start(Script.build)
    live.do(Script.train, 15)
    a = cluster.island("a")
    a.start(Script.build, inner=toy.adam)
    a.start(resume, Pickled(), cluster.folder, 6)
    with pytest.raises(RankError, match="history unrelated to this run's"):
        a.do(Script.step)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("method", "layout"),
    [(Pickled(), layouts.ddp), (Distributed(), layouts.fsdp2), (FLATTENED, layouts.fsdp2)],
    ids=["torch.save", "dcp", "flattened"],
)
def test_gloo_then_zeroband_then_gloo_then_zeroband(cluster, method, layout):
    expected = toy.model()
    inner = toy.adam(expected.parameters())
    for leg, backend in enumerate(["gloo", "zeroband"] * 2):
        island = cluster.launch("a", 2, min_islands=1)
        island.start(Script.init, backend)
        island.start(Script.build, layout, toy.adam)
        if leg > 0:
            island.start(resume, method, cluster.folder, 4 * leg)
        weights = island.do(Script.train, 4)
        island.start(save, method, cluster.folder)
        island.do(Script.leave)

        fresh = reference.DiLoCo(toy.model(), "")
        fresh.anchor.load_state_dict(expected.state_dict())
        fresh.models, fresh.inner = {"a": expected}, {"a": inner}
        for step in range(4):
            fresh.step("a", 4 * leg + step)
            if backend == "zeroband" and step == 2:
                fresh.round({"a": 3})
        toy.assert_close(weights, toy.weights_of(expected))
        if backend == "zeroband":
            assert "fresh" in island.log and "momentum" in island.log


@pytest.mark.parametrize("tampering", ["other weights", "only the model", "version"])
def test_outer_state_that_cannot_be_used(cluster, tampering):
    saved_run(cluster, 7)
    cluster.kill_all()
    saved = torch.load(cluster.folder / "a")
    a = cluster.island("a", min_islands=1)
    a.do(Script.build, inner=toy.adam, seed=4)
    if tampering == "version":
        saved["optimizer"]["state"][0]["zeroband_header"][0] = 99
        with pytest.raises(RankError, match=r"format version 99.* reads version 1"):
            a.do(lambda script: script.optimizer.load_state_dict(saved["optimizer"]))
        return
    if tampering == "other weights":
        a.do(lambda script: script.optimizer.load_state_dict(saved["optimizer"]))
    else:
        a.do(lambda script: script.model.load_state_dict(saved["model"]) is None)
    before = a.do(Script.weights)
    a.do(Script.sync)
    assert a.do(Script.status).round == 0
    assert ("discarding the checkpoint's outer state" in a.log) == (tampering == "other weights")
    a.do(Script.sync)
    toy.assert_identical(a.do(Script.weights), before)


def test_the_live_state_stays_the_optimizers_own(cluster):
    def inspect(script):
        script.build(layouts.fsdp2, toy.adam, dtype=torch.bfloat16)
        script.optimizer.load_state_dict(script.optimizer.state_dict())  # As Accelerate does.
        assert not script.optimizer.state
        script.train(4)
        assert all(len(entry) == 3 for entry in script.optimizer.state.values())
        replicated = []
        for entry in script.optimizer.state_dict()["state"].values():
            assert all(isinstance(value, torch.Tensor) for value in entry.values())
            assert entry["zeroband_anchor"].placements == entry["exp_avg"].placements
            replicated += [v for v in entry.values() if not hasattr(v, "placements")]
        return replicated

    a, b = cluster.islands("ab", 2)
    b.start(inspect)
    toy.assert_identical(*a.start(inspect).of_each_rank())
    assert "resumed" not in a.log


def test_a_parameter_without_inner_state_still_loads_into_plain_adam(cluster):
    def train(script):
        script.build(inner=toy.adam)
        script.model.unused = torch.nn.Parameter(torch.ones(2))
        script.optimizer = toy.adam(script.model.parameters())
        script.train(4)
        return script.optimizer.state_dict()

    saved = cluster.island("a", min_islands=1).do(train)
    model = toy.model()
    model.unused = torch.nn.Parameter(torch.ones(2))
    optimizer = toy.adam(model.parameters())
    optimizer.load_state_dict(saved)
    assert model.unused not in optimizer.state
    toy.assert_identical(saved["zeroband"][0]["zeroband_anchor"], torch.ones(2))


def test_map_location_moves_everything_but_the_outer_state(cluster):
    """The meta device stands in for a GPU."""

    def load(script, path):
        return torch.load(path, map_location="meta", weights_only=True)

    a, _ = saved_run(cluster, 4)
    loaded, saved = a.do(load, cluster.folder / "a"), torch.load(cluster.folder / "a")
    assert all(each.is_meta for each in loaded["model"].values())
    assert loaded["optimizer"]["param_groups"] == saved["optimizer"]["param_groups"]
    for position, entry in loaded["optimizer"]["state"].items():
        assert [key for key in entry if entry[key].is_meta] == ["step", "exp_avg", "exp_avg_sq"]
        for key in ("zeroband_header", "zeroband_anchor", "zeroband_momentum"):
            assert torch.equal(entry[key], saved["optimizer"]["state"][position][key])
