"""int2 and its residual, against a reference, through redos, changes of members and checkpoints."""

import pytest
import torch

from tests.support import checkpointing, layouts, reference, replay, toy
from tests.support.cluster import together
from tests.support.script import Script


class WithFeedback(reference.DiLoCo):
    def __init__(self, names):
        super().__init__(toy.model(0), names)
        self.residuals = {name: {} for name in names}

    @torch.no_grad()
    def round(self, steps):
        for key, anchor in self.anchor.named_parameters():
            mean = 0
            for name in steps:
                owed = anchor - self.models[name].get_parameter(key)
                owed += self.residuals[name].get(key, 0)
                self.residuals[name][key] = owed - (sent := replay.two_bits(owed))
                mean += sent / len(steps)
            anchor.grad = replay.four_bits(mean)
        self.outer.step()
        for model in self.models.values():
            model.load_state_dict(self.anchor.state_dict())


def test_the_residual_survives_a_redo_and_a_change_of_members(cluster):
    def spoil(script):
        script.model.module.head.bias.detach().fill_(torch.nan)

    cluster.settings |= {"codec": "int2", "min_islands": 3}
    a, b, c = islands = [cluster.island(name, 2 if name == "a" else 1) for name in "abc"]
    for island in islands:
        island.start(Script.join, layouts.ddp)
    together(islands, Script.rounds, 2)
    c.do(spoil)  # The round is done again without it.
    together(islands, Script.rounds)
    together(islands, Script.rounds)
    c.do(Script.leave)
    weights = together([a, b], Script.rounds, 2)
    toy.assert_identical(*weights)
    expected = WithFeedback("abc")
    expected.train(["abc", "abc", "ab"])
    expected.residuals["c"] = {}
    toy.assert_close(weights[0], expected.train(["abc", "ab", "ab"], first_step=9))


@pytest.mark.parametrize(
    ("method", "layout"),
    [(checkpointing.Pickled(), layouts.ddp), (checkpointing.Distributed(), layouts.fsdp2)],
    ids=["torch.save", "resharded"],
)
def test_the_residual_is_in_a_checkpoint(cluster, tmp_path, method, layout):
    def start_again(script):
        script.leave()
        script.init()
        script.build(layouts.ddp, seed=5)
        checkpointing.resume(script, method, tmp_path, 7)

    cluster.settings |= {"codec": "int2"}
    [island] = cluster.islands("a", ranks=2)
    island.do(Script.join, layout)
    island.do(Script.train, 7)
    island.do(checkpointing.save, method, tmp_path)
    island.do(start_again)
    weights = island.do(Script.train, 5)
    assert not [each for each in island.warnings if "checkpoint" in each]
    if layout is layouts.ddp:
        toy.assert_close(weights, WithFeedback("a").train(["a"] * 4))
    else:  # Blocks follow the shards, so only the residual itself can be compared.
        island.do(start_again)
        island.do(Script.sync)
        [saved, loaded] = island.do(_residuals, method, tmp_path / "a")
        assert all(each.any() for each in saved[:2])
        toy.assert_identical(saved, loaded)


def _residuals(script, method, path):
    """Those in the folder, and those that the island would save."""
    import torch.distributed.checkpoint as dcp

    own, stored = method.get(script), method.get(script)
    for entry in stored["optimizer"]["state"].values():
        entry["zeroband_residual"].zero_()
    dcp.load(stored, checkpoint_id=path)
    states = (each["optimizer"]["state"].values() for each in (stored, own))
    return [[entry["zeroband_residual"] for entry in state] for state in states]


def test_a_damaged_residual_is_found(cluster, tmp_path):
    cluster.settings |= {"codec": "int2"}
    islands = cluster.islands("ab")
    together(islands, Script.join)
    together(islands, Script.train, 4)
    together(islands, checkpointing.save, checkpointing.Pickled(), tmp_path)
    saved = torch.load(tmp_path / "b")
    saved["optimizer"]["state"][2]["zeroband_residual"][0, 0] += 1
    torch.save(saved, tmp_path / "b")
    together(islands, Script.leave)
    together(islands, Script.init)
    together(islands, Script.build)
    together(islands, checkpointing.resume, checkpointing.Pickled(), tmp_path, 4)
    together(islands, Script.sync)
    assert "checkpoint is damaged" in islands[1].log and "damaged" not in islands[0].log
