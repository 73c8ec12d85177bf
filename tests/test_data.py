"""Islands see different data, or the user is told."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from tests.support import layouts, toy
from tests.support.cluster import together


@pytest.mark.parametrize("vary", [True, False])
def test_each_island_gets_its_own_order_from_a_sampler_made_before_init(cluster, vary):
    def epochs(script):
        sampler = DistributedSampler(range(40), 2, script.rank)
        script.init()
        first = list(sampler)
        sampler.set_epoch(1)
        return first, list(sampler)

    pending = [cluster.launch(name, 2, vary_data=vary).start(epochs) for name in "ab"]
    a, b = (each.of_each_rank() for each in pending)
    for ranks in (a, b):
        assert sorted(ranks[0][0] + ranks[1][0]) == list(range(40))
    assert len({tuple(order) for order in (*a[0], *b[0])}) == (4 if vary else 2)


def _draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


def _seed(seed):
    for function in (torch.manual_seed, random.seed, np.random.seed):
        function(seed)


@pytest.mark.parametrize("vary", [True, False])
def test_equal_generators_are_moved_apart_and_equal_ranks_stay_equal(cluster, vary):
    def train(script, seed):
        script.build(layouts.ddp)
        _seed(seed + script.rank // 2)
        script.step()
        return _draw()

    islands = cluster.islands("abc", 3, vary_data=vary)
    pending = [island.start(train, seed) for island, seed in zip(islands, (1, 1, 5), strict=True)]
    a, b, c = (each.of_each_rank() for each in pending)
    assert b[0] == b[1] != b[2]
    assert all((x != y) == vary for x, y in zip(a[0], b[0], strict=True))
    for ranks, seed in ((a, 1), (c, 5)):
        _seed(seed)
        assert ranks[0] == _draw()


@pytest.mark.parametrize("same", [True, False])
@pytest.mark.parametrize("seen", ["inputs", "pseudo-gradients"])
def test_the_same_data_gets_a_loud_warning_by_the_second_round(cluster, same, seen):
    def train(script):
        # With other seeds and dropout, pseudo-gradients differ even on the same data.
        script.build(inner=toy.adam, seed=ord(script.name) if seen == "inputs" else 0)
        forward = script.model.forward
        if seen == "inputs":
            forward = lambda x: torch.nn.functional.dropout(script.model(x))  # noqa: E731
        for step in range(6):
            x, y = toy.batch("anyone" if same else script.name, step)
            toy.loss(forward(x), y).backward()
            script.optimizer.step()
            script.optimizer.zero_grad()

    islands = cluster.islands("ab")
    together(islands, train)
    for island in islands:
        assert island.log.count("SAME DATA") == same
        assert ("status().island_index" in island.log) == same


def test_the_model_can_be_copied_while_its_inputs_are_watched(cluster):
    def copy(script):
        script.build()
        script.step()
        return script.model

    copied = cluster.island("a", min_islands=1).do(copy)
    assert copied(toy.batch("a", 0)[0]).shape == (toy.ROWS, 2, 1)
