"""`zeroband set`"""

import getpass

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, eventually, together
from tests.support.commands import events, fails, succeeds, survey, train_until_stopped, training
from tests.support.script import Script

TUNED = {"codec": None, "sync_every": None}


def started(cluster, names="ab", *args, ranks=1, **settings):
    cluster.settings |= {"token": "secret", "heartbeat_timeout": 3, **settings}
    islands = cluster.islands(names, ranks)
    together(islands, Script.join, *args)
    return islands


def plans(islands, *keys):
    return {tuple(each.plan[key] for key in keys) for each in together(islands, Script.status)}


def train_together(islands, steps):
    def train(script):
        for _ in range(steps):
            script.step(script.status().global_step)
        script.sync()
        return script.weights()

    toy.assert_identical(*together(islands, train))


def test_the_round_after_the_next_commit_has_the_new_period_and_rates(cluster):
    islands = started(cluster)
    together(islands, Script.train, 4)
    said = succeeds(cluster, "set", "SYNC_EVERY=5", "zeroband_outer_lr=0.5", "outer-momentum = .25")
    assert "from round 3 on: ZEROBAND_SYNC_EVERY=5 ZEROBAND_OUTER_LR=0.5" in said
    weights = together(islands, Script.train, 2 + 2 * 5)

    expected = reference.DiLoCo(toy.model(), "ab")
    expected.train(["ab"] * 2)
    expected.outer.param_groups[0] |= {"lr": 0.5, "momentum": 0.25}
    expected.train(["ab"] * 2, period=5, first_step=6)
    toy.assert_identical(*weights)
    expected.assert_anchor_is(weights[0])
    assert plans(islands, "sync_every", "outer_lr", "outer_momentum") == {(5, 0.5, 0.25)}
    found = survey(cluster)
    assert (found["settings"]["ZEROBAND_SYNC_EVERY"], found["plan"]["sync_every"]) == ("5", 5)
    [event] = events(cluster, "settings_changed")
    assert event["by"].startswith(f"{getpass.getuser()}@") and event["by"] in event["text"]
    assert not any(island.warnings for island in islands)


def test_bad_input_changes_nothing_and_is_named(cluster):
    islands = started(cluster, overlap=1)
    together(islands, Script.train, 4)
    for words, cause in (
        (["SYNC_EVRY=5"], "did you mean ZEROBAND_SYNC_EVERY?"),
        (["CODEC=int4", "SYNC_EVERY=0"], "ZEROBAND_SYNC_EVERY is '0'; it accepts"),
        (["SYNC_EVERY="], "is not NAME=VALUE"),
        (["SYNC_EVERY", "5"], "is not NAME=VALUE"),
        (["OUTER_LR=nan"], "a number above 0"),
        (["SYNC_EVERY=1"], "ZEROBAND_OVERLAP is 1; it accepts less than"),
        (["SYNC_EVERY=99", "FRAGMENTS=20"], "only 14 parameters are trained"),
        (["MODE=ddp"], "ZEROBAND_MODE cannot change"),
        (["TOKEN=x"], "ZEROBAND_TOKEN cannot change"),
        (["CODEC=auto"], "only in a tuned run"),
        (["CODEC=int4", "codec=int8"], "given twice"),
    ):
        assert cause in fails(cluster, "set", *words)
    for token in ("another", None):
        assert "token" in fails(cluster, "set", "SYNC_EVERY=5", token=token)
    together(islands, Script.train, 6)
    assert plans(islands, "sync_every", "codec") == {(3, "fp32")}
    assert not events(cluster, "settings_changed")


@pytest.mark.waiting
@pytest.mark.parametrize("own", [{}, {"sync_every": 4}], ids=["old", "new"])
def test_a_change_outlives_its_coordinator_and_a_restart_takes_it(cluster, own):
    a, b, c = started(cluster, "abc")
    together([a, b, c], Script.rounds)
    address = survey(cluster)["islands"][1]["address"]
    succeeds(cluster, "set", "H=4", "--at", address, coordinator=None)
    a.kill()  # Before any commit has carried it.
    together([b, c], Script.train, 3 + 4)
    assert plans([b, c], "sync_every") == {(4,)} and b.do(Script.status).round == 3
    assert (
        "has set ZEROBAND_SYNC_EVERY=4" in events(cluster, "settings_changed", address)[0]["text"]
    )
    a = cluster.island("a", **own)
    with training(cluster, [b, c]):
        a.do(Script.join)
        assert plans([a], "sync_every") == {(4,)}
        a.kill()
    assert "takes the run's plan" in a.warnings[0] and "ZEROBAND_SYNC_EVERY=4" in a.warnings[0]
    with pytest.raises(RankError, match="ZEROBAND_CODEC is int8 here and fp32 in the run"):
        cluster.island("d", codec="int8", coordinator=address).do(Script.join)


CHANGES = [
    {"overlap": 2},
    {"sync_every": 12, "fragments": 3},
    {"codec": "int2", "overlap": 1},
    {"fragments": 1, "overlap": 0, "codec": "bf16"},
    {"sync_every": 4, "fragments": 2},
]


@pytest.mark.heavy
@pytest.mark.parametrize("settings", [{}, TUNED], ids=["fixed", "tuned"])
def test_every_setting_can_change_under_sharded_islands(cluster, settings):
    islands = started(cluster, "ab", layouts.fsdp2, ranks=2, **settings)
    for change in CHANGES:
        succeeds(cluster, "set", *(f"{name}={value}" for name, value in change.items()))
        train_together(islands, 35)
        assert plans(islands, *change) == {tuple(change.values())}
    assert [island.warnings for island in islands] == [[], []]
    late = cluster.island("c")
    with training(cluster, islands, pause=0.02):
        late.do(Script.join)
        assert plans([late], "fragments", "sync_every", "codec") == {(2, 4, "bf16")}
        late.kill()


def test_a_tuned_run_keeps_what_is_set_and_takes_back_what_is_auto(cluster):
    islands = started(cluster, **TUNED)
    succeeds(cluster, "set", "SYNC_EVERY=7", "OUTER_MOMENTUM=0.5")
    train_together(islands, 45)
    assert plans(islands, "tune", "sync_every", "outer_momentum") == {("auto", 7, 0.5)}
    succeeds(cluster, "set", "SYNC_EVERY=auto")
    train_together(islands, 10)
    assert plans(islands, "sync_every", "outer_momentum") == {(30, 0.5)}


@pytest.mark.waiting
@pytest.mark.parametrize("settings", [{}, TUNED], ids=["fixed", "tuned"])
def test_the_period_can_become_a_time_and_steps_again(cluster, settings):
    islands = started(cluster, **settings)
    pending = [island.start(train_until_stopped) for island in islands]
    succeeds(cluster, "set", "SYNC_EVERY=200ms")
    eventually(lambda: survey(cluster)["plan"]["sync_every"] == "0.2s", "a timed plan")
    first = survey(cluster)["round"]
    eventually(lambda: survey(cluster)["round"] > first + 4, "timed rounds")
    succeeds(cluster, "set", "SYNC_EVERY=2")
    eventually(lambda: survey(cluster)["plan"]["sync_every"] == 2, "a plan in steps")
    succeeds(cluster, "stop", "--out", cluster.folder / "model")
    assert [each.result() for each in pending] == [0, 0]
    toy.assert_identical(*together(islands, Script.weights))


def test_the_codec_of_ddp_mode_can_change(cluster):
    cluster.settings |= {"mode": "ddp", "sync_every": None}
    islands = cluster.islands("ab")
    together(islands, Script.build)
    together(islands, Script.train, 2)
    assert "belongs to ZEROBAND_MODE=diloco" in fails(cluster, "set", "SYNC_EVERY=5")
    assert "error feedback" in fails(cluster, "set", "CODEC=int2")
    succeeds(cluster, "set", "CODEC=int8")
    toy.assert_identical(*together(islands, Script.train, 3))
    assert plans(islands, "codec") == {("int8",)}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("launch", "change"),
    [
        ({}, ["OVERLAP=2", "CODEC=int2"]),
        ({"overlap": 2, "codec": "int2"}, ["OVERLAP=0", "CODEC=fp32", "FRAGMENTS=3"]),
    ],
)
def test_a_whole_restart_has_its_own_settings_and_says_so(cluster, tmp_path, launch, change):
    def state_of(script):
        return dict(zip("mo", get_state_dict(script.model, script.optimizer), strict=True))

    def resume(script):
        script.build(inner=toy.adam)
        dcp.load(state := state_of(script), checkpoint_id=tmp_path / script.name)
        set_state_dict(
            script.model, script.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
        )
        script.sync()

    islands = started(cluster, "ab", layouts.plain, toy.adam, **launch)
    together(islands, Script.train, 5)
    succeeds(cluster, "set", *change)
    together(islands, Script.train, 11)
    together(islands, lambda s: dcp.save(state_of(s), checkpoint_id=tmp_path / s.name))
    before = islands[0].do(Script.status).round
    cluster.kill_all()
    islands = cluster.islands("ab")
    together(islands, resume)
    assert islands[0].do(Script.status).round == before
    train_together(islands, 7)
    [warning] = islands[0].warnings
    assert "had been changed by `zeroband set`" in warning


@pytest.mark.parametrize("total", [None, 8], ids=["sync", "the end"])
def test_new_fragments_that_meet_a_sync_or_the_end_leave_no_step_out(cluster, total):
    islands = started(cluster, sync_every=6, total_steps=total)
    succeeds(cluster, "set", "FRAGMENTS=3")
    together(islands, Script.train, 8)
    together(islands, Script.sync)
    expected = reference.DiLoCo(toy.model(), "ab")
    expected.train(["ab"], period=6)
    expected.train(["ab"], period=2, first_step=6)
    for weights in together(islands, Script.weights):
        expected.assert_anchor_is(weights)
