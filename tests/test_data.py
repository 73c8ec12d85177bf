"""Islands see different data, or the user is told."""

import gc
import itertools
import random
import sys
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from tests.support import layouts, toy
from tests.support.cluster import together
from zeroband_ext._session import process_state
from zeroband_ext._session.session import INDEX_CLAIM_SECONDS
from zeroband_ext._training.same_data import SameDataCheck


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


ROWS = range(100, 161)  # A number that neither ranks nor parts divide.


def _seeded():
    return torch.Generator().manual_seed(3)


def _stateful(**arguments):
    from torchdata.stateful_dataloader import StatefulDataLoader  # After init_process_group.

    return StatefulDataLoader(ROWS, 4, **arguments)


def _stateful_distributed():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return _stateful(sampler=StatefulDistributedSampler(ROWS, 1, 0))


# Each gives every row once in an epoch.
SHUFFLED = {
    "shuffle": lambda: DataLoader(ROWS, 4, shuffle=True),
    "generator": lambda: DataLoader(ROWS, 4, shuffle=True, generator=_seeded()),
    "global": lambda: DataLoader(ROWS, 4, shuffle=True, generator=torch.default_generator),
    "subset": lambda: DataLoader(range(200), 4, sampler=SubsetRandomSampler(torch.tensor(ROWS))),
    "weighted": lambda: DataLoader(ROWS, 4, sampler=WeightedRandomSampler(ROWS, len(ROWS), False)),
    "distributed": lambda: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0)),
    "stateful": lambda: _stateful(shuffle=True),
    "stateful distributed": _stateful_distributed,
}
WITH_REPLACEMENT = {
    "random": lambda: DataLoader(ROWS, 4, sampler=RandomSampler(ROWS, True, 90)),
    "odd rows": lambda: DataLoader(
        ROWS, 4, sampler=WeightedRandomSampler([row % 2 for row in ROWS], 90)
    ),
}


def _epochs(script, sources=SHUFFLED | WITH_REPLACEMENT):
    """For each source: the rows of two epochs, and the global generator's next value."""
    seen = {}
    for name, make in sources.items():
        torch.manual_seed(0)
        loader = make()
        batches = list(loader), list(loader)
        assert len(batches[0]) == len(loader), name
        seen[name] = *(torch.cat(each).tolist() for each in batches), torch.rand(1).item()
    return seen


def _stock(cluster, function):
    return cluster.launch("stock").do(function)


def test_shuffling_loaders_differ_from_the_first_batch_and_leave_the_global_generator(cluster):
    stock = _stock(cluster, _epochs)
    ranks = [island.start(_epochs).of_each_rank() for island in cluster.islands("abc", 2)]
    assert all(first == second for first, second in ranks)
    islands = [first for first, _ in ranks]
    assert islands[0] == stock == cluster.island("d", vary_data=0, min_islands=3).do(_epochs)
    for name, (_, _, next_value) in stock.items():
        assert len({frozenset(each[name][0][:4]) for each in islands}) == 3, name
        for first, second, value in (each[name] for each in islands):
            assert value == next_value, name
            assert (first == second) == ("distributed" in name), name
            if name in SHUFFLED:
                assert sorted(first) == sorted(second) == list(ROWS), name
    assert all(row % 2 for each in islands for row in each["odd rows"][0])


@pytest.mark.parametrize("vary", [True, False])
def test_data_shard_gives_disjoint_parts_of_one_length(cluster, vary):
    stock = _stock(cluster, _epochs)
    islands = [cluster.island(f"i{n}", data_shard=f"{n}/3", vary_data=vary) for n in range(3)]
    seen = together(islands, _epochs)
    for name, (whole, _, next_value) in stock.items():
        parts = [{*each[name][0], *each[name][1]} for each in seen]
        assert sum(map(len, parts)) == len(set.union(*parts)), name
        assert {len(each[name][0]) for each in seen} == {-(-len(whole) // 3)}, name
        assert {each[name][2] for each in seen} == {next_value}, name
        if name in SHUFFLED:
            assert sorted(set.union(*parts)) == list(ROWS), name


def test_data_shard_keeps_ranks_disjoint_and_leaves_other_orders_whole(cluster):
    class OwnOrder(DistributedSampler):
        def __iter__(self):
            return iter(range(self.num_samples))

    def read(script):
        with pytest.raises(ValueError, match=r"DATA_SHARD is ./2, and the data has 1 rows"):
            list(RandomSampler(range(1)))
        own = OwnOrder(range(40))
        assert len(own) == len(list(own)) == 40 // own.num_replicas
        assert list(DistributedSampler(range(40), 1, 0, shuffle=False)) == list(range(40))
        assert list(DataLoader(range(40), None)) == list(range(40))
        return list(DistributedSampler(range(40)))

    a, b = cluster.island("a", 2, data_shard="0/2"), cluster.island("b", data_shard="1/2")
    ranks = a.start(read).of_each_rank() + b.start(read).of_each_rank()
    assert sorted(itertools.chain(*ranks)) == list(range(40))


def test_a_stateful_loader_resumes_where_it_stopped(cluster):
    def resume(script):
        for make in (lambda: _stateful(shuffle=True), _stateful_distributed):
            loader, resumed = make(), make()
            batches = iter(loader)
            next(batches), next(batches)
            resumed.load_state_dict(loader.state_dict())
            assert torch.equal(torch.cat(list(batches)), torch.cat(list(resumed)))

    islands = [*cluster.islands("ab"), cluster.island("c", data_shard="1/2")]
    together(islands, resume)


class _Noise:
    def __len__(self):
        return 2

    def __getitem__(self, _):
        return _draw()


def test_workers_draw_other_numbers_on_each_island_and_equal_ones_on_equal_ranks(cluster):
    def first(script):
        _seed(0)
        loader = DataLoader(_Noise(), None, num_workers=1, multiprocessing_context="fork")
        return next(iter(loader)), _draw()

    stock = _stock(cluster, first)
    a, b = (island.start(first).of_each_rank() for island in cluster.islands("ab", 2))
    assert a[0] == a[1] == stock and b[0] == b[1]
    assert all(x != y for x, y in zip(a[0][0], b[0][0], strict=True))
    assert b[0][1] == stock[1]


def test_no_other_package_is_imported(cluster):
    imported = cluster.island("a").do(lambda script: set(sys.modules))
    assert not imported & {"torchdata", "datasets", "transformers", "torchtitan"}


@pytest.mark.parametrize(
    ("parts", "shuffle", "warning"),
    [
        (("0/2", "1/2"), True, None),
        (("0/2", "1/2"), False, "has had NO EFFECT"),
        (("1/2", "1/2"), True, "OVERLAP"),
        (("0/2", "1/3"), True, "OVERLAP"),
        (("0/2", None), True, "OVERLAP"),
    ],
)
def test_a_part_that_is_not_taken_or_not_disjoint_gets_a_warning(cluster, parts, shuffle, warning):
    def train(script):
        script.build()
        for row in itertools.islice(DataLoader(ROWS, None, shuffle=shuffle), 6):
            script.step(row)

    islands = [cluster.island(n, data_shard=part) for n, part in zip("ab", parts, strict=True)]
    together(islands, train)
    for island in islands:
        about_parts = [each for each in island.warnings if "DATA_SHARD" in each]
        assert [warning in each for each in about_parts] == [True] * bool(warning)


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
        assert ("ZEROBAND_DATA_SHARD" in island.log) == same


def test_the_model_can_be_copied_while_its_inputs_are_watched(cluster):
    def copy(script):
        script.build()
        script.step()
        return script.model

    copied = cluster.island("a", min_islands=1).do(copy)
    assert copied(toy.batch("a", 0)[0]).shape == (toy.ROWS, 2, 1)


def test_watching_inputs_skips_a_cuda_graph_capture_and_keeps_no_model_alive():
    model = torch.nn.Linear(1, 1)
    sameness = SameDataCheck([model])
    sameness.count_step()
    for capturing in (True, False):
        with (
            mock.patch("torch.cuda.is_initialized", return_value=True),
            mock.patch("torch.cuda.is_current_stream_capturing", return_value=capturing),
        ):
            model(torch.ones(1))
        assert len(sameness.note([])["inputs"]) == (not capturing)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None
    sameness.stop()


def test_a_rank_that_loads_long_before_rank_0_draws_with_the_checkpoints_index(cluster):
    def load(script):
        if script.rank == 0:
            time.sleep(INDEX_CLAIM_SECONDS + 0.5)
        process_state.current.session.claim_index(7)
        return script.status().island_index

    assert cluster.island("a", 2).start(load).of_each_rank() == [7, 7]
