"""Which GPUs each rank gets, on machines whose GPUs are pretended."""

import os
import sys
from unittest import mock

import pytest
import torch

from zeroband_ext.cli import run
from zeroband_ext.dropin import job

EXAMPLES = os.path.join(os.path.dirname(__file__), "..", "examples")


def pretend(monkeypatch, gpus):
    """As the driver does, it counts only those that the variable lists."""

    def count():
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        return gpus if listed is None else len([word for word in listed.split(",") if word])

    monkeypatch.setattr(os, "environ", dict(os.environ))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    monkeypatch.setattr(torch.cuda, "device_count", count)


@pytest.mark.parametrize(
    ("gpus", "shares", "note"),
    [
        (0, [], ""),
        (1, ["0", "0"], "needs 2 GPUs to train on them, and this machine shows 1"),
        (2, ["0,1", "0,1"], "4 ranks share 2 GPUs"),
        (3, ["0,1", "2,0"], "4 ranks share 3 GPUs"),
        (4, ["0,1", "2,3"], ""),
        (8, ["0,1,2,3", "4,5,6,7"], ""),
    ],
)
def test_run_gives_each_rank_a_gpu_or_says_what_it_needs(monkeypatch, capsys, gpus, shares, note):
    pretend(monkeypatch, gpus)
    assert run._share_out_gpus(islands=2, ranks=2) == shares
    said = capsys.readouterr().err
    assert note in said and bool(said) == bool(note)


def test_the_list_of_gpus_ends_where_the_drivers_does(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3,-1,4,6")
    assert run._share_out_gpus(islands=2, ranks=1) == ["5", "3"]


def test_the_examples_take_gpus_only_if_every_rank_has_one(cluster):
    def choose(script, gpus, virtual=False):
        local = {"LOCAL_RANK": "0"} if virtual else {}
        with (
            mock.patch("sys.path", [EXAMPLES]),
            mock.patch("torch.cuda.device_count", return_value=gpus),
            mock.patch("torch.cuda.set_device"),
            mock.patch.dict(os.environ, local),
        ):
            return str(__import__("bytelm").device_of_this_rank())

    island = cluster.launch("a", 2, coordinator=None)
    island.do(lambda script: script.init())
    for gpus in (0, 1):
        assert island.start(choose, gpus).of_each_rank() == ["cpu", "cpu"]
    assert island.log.count("training on the CPU") == 1
    for gpus in (2, 8):
        assert island.start(choose, gpus).of_each_rank() == ["cuda:0", "cuda:1"]
    assert island.start(choose, 1, virtual=True).of_each_rank() == ["cuda:0", "cuda:0"]


def cut(monkeypatch, gpus, island_size, rank, nodes=2, ranks=8, **environment):
    """Returns the environment of one rank of a torchrun job, after the cut."""
    pretend(monkeypatch, gpus)
    monkeypatch.setattr(sys.modules["torch.distributed.rendezvous"], "_rendezvous_handlers", {})
    given = {
        "ZEROBAND_ISLAND_SIZE": island_size,
        "RANK": rank,
        "WORLD_SIZE": nodes * ranks,
        "LOCAL_RANK": rank % ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "GROUP_RANK": rank // ranks,
        "GROUP_WORLD_SIZE": nodes,
    }
    os.environ.update({name: str(value) for name, value in {**given, **environment}.items()})
    job.cut()
    return dict(os.environ)


@pytest.mark.parametrize("rank", range(16))
def test_islands_within_a_node_keep_to_their_own_gpus(monkeypatch, rank):
    seen = cut(monkeypatch, 8, 4, rank)
    gpus = seen["CUDA_VISIBLE_DEVICES"].split(",")
    by_local_rank, by_rank = gpus[int(seen["LOCAL_RANK"])], gpus[int(seen["RANK"]) % len(gpus)]
    assert by_local_rank == by_rank == str(rank % 8)
    assert len(gpus) == int(seen["LOCAL_WORLD_SIZE"]) == int(seen["WORLD_SIZE"]) == 4


@pytest.mark.parametrize(("gpus", "island_size"), [(0, 4), (4, 4), (8, 8), (8, 16), (8, "node")])
def test_other_cuts_leave_gpus_and_local_ranks_alone(monkeypatch, gpus, island_size):
    seen = cut(monkeypatch, gpus, island_size, 13)
    assert "CUDA_VISIBLE_DEVICES" not in seen and seen["LOCAL_RANK"] == "5"


def test_a_node_is_an_island_under_virtual_local_ranks(monkeypatch):
    seen = cut(monkeypatch, 8, "node", 13, LOCAL_RANK=0, CUDA_VISIBLE_DEVICES=5)
    assert (seen["RANK"], seen["WORLD_SIZE"], seen["CUDA_VISIBLE_DEVICES"]) == ("5", "8", "5")


def test_unequal_nodes_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="equally many ranks on each"):
        cut(monkeypatch, 0, "node", 1, ranks=2, WORLD_SIZE=6)
