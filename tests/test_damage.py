"""Damage to the outer state is found, and never reaches an island whose copy is sound."""

import shutil

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.checkpoints import make
from tests.support import layouts, reference, toy
from tests.support.checkpointing import Distributed, Pickled, resume, save
from tests.support.cluster import Cluster, RankError, together
from tests.support.script import Script
from tests.test_checkpoint_formats import KEPT

HEAD = 12  # The position of head.weight in the optimizer.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """After two rounds: a and b by torch.save, and c, which has two shards, by dcp.save."""
    cluster = Cluster(tmp_path_factory.mktemp("saved"))
    a, b = cluster.islands("ab", min_islands=3)
    c = cluster.island("c", 2)
    for island, layout, method in (
        (a, layouts.plain, Pickled()),
        (b, layouts.plain, Pickled()),
        (c, layouts.fsdp2, Distributed()),
    ):
        island.start(Script.join, layout)
        island.start(Script.rounds, 2)
        island.start(save, method, cluster.folder)
    together([a, b, c], Script.leave)
    cluster.close()
    return cluster.folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoints")


def edit(path, change):
    checkpoint = torch.load(path)
    change(checkpoint["optimizer"]["state"])
    torch.save(checkpoint, path)


def not_finite(state):
    state[0]["zeroband_anchor"].view(torch.int32).view(-1)[:3] = -1


def last_bit(key, parameter=HEAD):
    def flip(state):
        state[parameter][key].view(torch.int32).view(-1)[1] ^= 1

    return flip


def more_work(state):
    state[0]["zeroband_header"][7] += 1000


def every_header(state):
    for entry in state.values():
        entry["zeroband_header"][7] += 1000


def canary(state):
    state[0]["zeroband_header"][1] ^= 1


def zeroed_header(start):
    return lambda state: state[0]["zeroband_header"][start:].zero_()


def swapped(state):
    state[0]["zeroband_momentum"], state[1]["zeroband_momentum"] = (
        state[1]["zeroband_momentum"],
        state[0]["zeroband_momentum"],
    )


def overwrite_in_shard(path, row, first_value):
    old, new = row.numpy().tobytes(), torch.as_tensor(first_value).numpy().tobytes()
    (file,) = (each for each in path.glob("*.distcp") if old in each.read_bytes())
    file.write_bytes(file.read_bytes().replace(old, new + old[len(new) :]))


def load(island, folder, method, layout=layouts.plain):
    island.start(Script.build, layout, seed=5)
    island.start(resume, method, folder, 6)
    return island.start(Script.sync)


def assert_repaired(damaged, sound):
    weights = together([damaged, sound], Script.rounds_until, 4)
    toy.assert_identical(*weights)
    reference.assert_diloco(weights[0], ["abc"] * 2 + [damaged.name + sound.name] * 2)
    assert "this island's checkpoint is damaged" in damaged.warnings[0]
    assert not sound.warnings


@pytest.mark.parametrize(
    ("victim", "damage"),
    [
        ("a", not_finite),
        ("b", last_bit("zeroband_anchor")),
        ("a", last_bit("zeroband_momentum")),
        ("a", swapped),
        ("a", more_work),
        ("a", every_header),
        ("a", canary),
        ("a", zeroed_header(0)),
        ("a", zeroed_header(3)),
    ],
    ids=[
        *("not-finite", "anchor", "momentum", "swapped", "one-header", "every-header"),
        *("canary", "header-zeroed", "header-cut-short"),
    ],
)
def test_an_island_with_a_damaged_checkpoint_takes_the_sound_state(cluster, folder, victim, damage):
    edit(folder / victim, damage)
    islands = {island.name: island for island in cluster.islands("ab")}
    for island in islands.values():
        load(island, folder, Pickled())
    assert_repaired(islands.pop(victim), *islands.values())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("ranks", "layout"), [(3, layouts.fsdp2), (2, layouts.ddp)])
def test_damage_is_found_under_another_sharding(cluster, folder, ranks, layout):
    dcp_to_torch_save(folder / "c", folder / "whole")
    momentum = torch.load(folder / "whole")["optimizer"]["state"]["first.up.weight"]
    row = momentum["zeroband_momentum"][-1]
    overwrite_in_shard(folder / "c", row, row[0].nextafter(row[0] + 1))
    c, a = cluster.island("c", ranks), cluster.island("a")
    load(c, folder, Distributed(), layout), load(a, folder, Pickled())
    assert_repaired(c, a)


@pytest.mark.parametrize("value", [torch.nan, 3.0])
def test_damage_to_a_shard_of_the_weights_is_not_taken_in_silence(cluster, value):
    """In ddp mode the weights are the state, and a shard of them has no checksum."""
    islands = cluster.islands("ab", 2, mode="ddp")
    together(islands, Script.build, layouts.fsdp2)
    weights = together(islands, Script.train, 3)[0]
    together(islands, save, Distributed(), cluster.folder)
    cluster.kill_all()
    overwrite_in_shard(cluster.folder / "a", weights["first.up.weight"][-1], value)
    a, b = islands = cluster.islands("ab", 2, mode="ddp")
    together(islands, Script.build, layouts.fsdp2, seed=2)
    together(islands, resume, Distributed(), cluster.folder, 3)
    ends = together(islands, Script.train, 1)
    toy.assert_identical(*ends)
    if value == 3:
        assert "another island has other weights for round 3" in b.warnings[0]
    else:
        assert "the weights of first.up.weight hold NaN" in a.warnings[0] and not b.warnings
        toy.assert_close(ends[0], reference.data_parallel(["ab"] * 3 + ["b"], toy.sgd))


def test_weights_that_have_become_nan_do_not_displace_the_outer_state(cluster, folder):
    checkpoint = torch.load(folder / "a")
    checkpoint["model"]["head.weight"][0, 0] = torch.nan
    torch.save(checkpoint, folder / "a")
    islands = cluster.islands("ab")
    for island in islands:
        load(island, folder, Pickled())
    assert_repaired(*islands)


def test_with_no_sound_copy_all_stop_rather_than_start_afresh(cluster, folder):
    edit(folder / "a", not_finite)
    # b still names the cause after a has given up and left.
    a, b = cluster.island("a", round_timeout=2), cluster.island("b", round_timeout=4)
    for pending in (load(a, folder, Pickled()), b.start(Script.join)):
        with pytest.raises(RankError, match=r"a sound copy of the run's state|trained state"):
            pending.result()


@pytest.mark.parametrize("case", ["diloco-in-flight", "dpu"])
def test_damage_to_a_round_in_flight_is_found(cluster, tmp_path, case):
    def flip(state):
        for entry in state.values():
            entry["zeroband_sent"].view(torch.int32).view(-1)[1] ^= 1 << 20

    folder = shutil.copytree(KEPT / "3" / case, tmp_path / case)
    edit(folder / "torch" / "a", flip)
    a, b = resume_kept(cluster, folder)
    for island in (a, b):
        island.queue[-1].result()
    assert "this island's checkpoint is damaged" in a.warnings[0]
    assert "starting from the weights of b" in b.log and "has taken the run's sound state" in a.log


def resume_kept(cluster, folder):
    cluster.settings, address = {}, cluster.address
    islands = [cluster.launch(name) for name in make.ISLANDS]
    for island in islands:
        island.start(lambda script: make.resume(script.name, address, folder, "torch"))
    return islands


def test_format_1_has_no_checksums_but_a_non_finite_anchor_is_damage(cluster, tmp_path):
    folder = shutil.copytree(KEPT / "1" / "diloco", tmp_path / "diloco")
    edit(folder / "torch" / "a", not_finite)
    islands = resume_kept(cluster, folder)
    a, b = (each.queue[-1].result()["after_sync"] for each in islands)
    assert a == b and torch.tensor(a).isfinite().all()
    assert "is not finite" in islands[0].warnings[0]


def test_two_islands_that_differ_with_no_evidence_both_stop(cluster, tmp_path):
    folder = shutil.copytree(KEPT / "1" / "diloco", tmp_path / "diloco")
    edit(folder / "torch" / "a", last_bit("zeroband_momentum", 0))
    for island in resume_kept(cluster, folder):
        with pytest.raises(RankError, match="nothing shows which is sound"):
            island.queue[-1].result()


def test_an_island_that_flushes_denormals_keeps_the_same_bits(cluster):
    """With no more updates, this momentum takes three rounds to pass through the denormals."""
    a, _ = islands = cluster.islands("ab", outer_momentum=1e-13)
    a.do(lambda _: torch.set_flush_denormal(True))
    together(islands, Script.build)
    together(islands, Script.train, 3)
    together(islands, lambda script: script.optimizer.param_groups[0].update(lr=0))
    toy.assert_identical(*together(islands, Script.train, 15))
    assert not any(island.warnings for island in islands)


def test_loaded_weights_that_hold_nan_give_way_to_another_islands(cluster):
    def join(script):
        script.build()
        weights = toy.model(8).state_dict()
        if script.name == "a":
            weights["head.weight"][0, 0] = torch.nan
        script.model.load_state_dict(weights)
        script.sync()
        return script.weights()

    a, b = islands = cluster.islands("ab")
    toy.assert_identical(toy.model(8).state_dict(), *together(islands, join))
    assert "the weights of head.weight hold NaN" in a.warnings[0] and not b.warnings


def test_in_ddp_mode_weights_that_were_saved_as_nan_do_not_win_by_their_work(cluster):
    a, b = islands = cluster.islands("ab", mode="ddp")
    together(islands, Script.build)
    together(islands, Script.train, 3)
    b.do(save, Pickled(), cluster.folder)
    together(islands, Script.train, 2)
    a.do(lambda script: script.model.head.weight.data.fill_(torch.nan) is None)
    a.do(save, Pickled(), cluster.folder)
    cluster.kill_all()
    a, b = islands = cluster.islands("ab", mode="ddp")
    together(islands, Script.build)
    together(islands, resume, Pickled(), cluster.folder, 3)
    ends = together(islands, Script.train, 1)
    toy.assert_identical(*ends)
    toy.assert_close(ends[0], reference.data_parallel(["ab"] * 3 + ["b"], toy.sgd))
