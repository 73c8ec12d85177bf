"""Agreement among many ranks on many tensors. Ranks are threads here, unless a test says not."""

import itertools
import math
import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from benchmarks import many_tensors
from tests.support import layouts, toy
from tests.support.cluster import free_port
from zeroband_ext._model import grids
from zeroband_ext._model.local_parameters import (
    LocalParameter,
    Shard,
    local_parameter_of,
    shards_of,
)
from zeroband_ext._session.ranks import Ranks, fresh_prefix
from zeroband_ext._training import census, damage, fingerprints, layout, staging
from zeroband_ext._training.checksums import fingerprint_of
from zeroband_ext._training.record import Checksums


class CountingStore:
    def __init__(self):
        store, self.sizes = dist.HashStore(), []
        self.get, self.check, self.add, self._set = store.get, store.check, store.add, store.set

    def set(self, key, value):
        self.sizes.append(len(value))
        self._set(key, value)


def on_ranks(size, work, store=None):
    """The result of `work(ranks)`, which every rank must share."""
    store = store or CountingStore()
    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(lambda rank: work(Ranks(store, rank, size, 60)), range(size))
    assert all(each == first for each in others)
    return first


def chunks_of(shape, cuts):
    """Each cell's offset and size, as torch cuts it; None if it is empty."""
    cells = [torch.arange(math.prod(shape)).view(shape)]
    for dimension, parts in cuts:
        cut = ([] if each is None else each.chunk(parts, dimension) for each in cells)
        cells = [part for each in cut for part in (*each, *[None] * (parts - len(each)))]
    corners = list(itertools.product(*map(range, shape)))
    return [None if c is None else (corners[c.flatten()[0]], tuple(c.shape)) for c in cells]


def held(name, whole, shards, partners=(0,)):
    parts = [
        whole[tuple(map(slice, s.offset, map(sum, zip(s.offset, s.size, strict=True))))]
        for s in shards
    ]
    values = torch.cat([torch.empty(0), *(part.flatten() for part in parts)])
    return LocalParameter(values, name, shards, list(partners))


def by_rows(name, whole, part, parts, partners=(0,)):
    shape, cell = tuple(whole.shape), grids.Cell(((0, parts),), part)
    shard = Shard(name, shape, *grids.box_of(cell, shape), 0, cell)
    return held(name, whole, [shard] if shard.count else [], partners)


def random_island(dice, tensors):
    """For each rank, its local parameters: grids, flat ranges, and cells that are guessed wrong."""
    island = [[] for _ in range(dice.choice([1, 4, 6, 8]))]
    size, seeds = len(island), [dice.random() for _ in range(3)]
    for name, whole in tensors.items():
        shape, plan = tuple(whole.shape), random.Random(dice.choice(seeds))
        order = plan.sample(range(size), size)
        outer = plan.choice([n for n in (1, 2, 3, 4) if size % n == 0])
        inner = plan.choice([n for n in (1, 2) if size % (n * outer) == 0])
        cuts = tuple(sorted((plan.randrange(2) % len(shape), n) for n in (outer, inner)))
        boxes, kind = chunks_of(shape, cuts), dice.choice(["grid"] * 4 + ["flat", "wrong"])
        for rank, number in zip(order, itertools.cycle(range(len(boxes)))):
            guess = grids.Cell(cuts, number if kind == "grid" or rank % 2 else 0)
            shards = [Shard(name, shape, *boxes[number], 0, guess)] if boxes[number] else []
            if kind == "flat":
                begin, end = (whole.numel() * n // len(boxes) for n in (number, number + 1))
                shards = list(shards_of(name, shape, begin, end - begin, 0))
            island[rank].append(held(name, whole, shards))
    return island


def random_tensors(dice):
    shapes = [tuple(dice.randint(1, 9) for _ in range(dice.randint(1, 3))) for _ in range(4)]
    generator = torch.Generator().manual_seed(dice.getrandbits(32))
    return {f"w{n:02}": torch.randn(dice.choice(shapes), generator=generator) for n in range(12)}


def agree(island, store=None):
    def work(ranks):
        return layout.agree(ranks, island[ranks.rank], LocalParameter.own, 1, 1)

    return on_ranks(len(island), work, store)


def values_of(local_parameters):
    return [(s, staging.values_of(p.own(), s)) for p in local_parameters for s in p.shards]


def state_id(island, store=None):
    def work(ranks):
        return fingerprints.of_values(ranks, "", values_of(island[ranks.rank]))

    return on_ranks(len(island), work, store)


def frozen_id(island, store=None):
    return on_ranks(len(island), lambda r: fingerprints.of_frozen(r, "", island[r.rank]), store)


def spelt_out(given):
    shards = [
        (each["parameter"], tuple(each["box"]["offset"]), tuple(each["box"]["size"]), each["group"])
        for each in given["shards"]
    ]
    for index, number in enumerate(given["rule_of"]):
        if number >= 0:
            grid = given["grids"][given["rules"][number]["grid"]]
            cuts = [(cut["dimension"], cut["parts"]) for cut in grid["cuts"]]
            cells = zip(
                chunks_of(given["rules"][number]["shape"], cuts), grid["groups"], strict=True
            )
            shards += [(index, *box, group) for box, group in cells if box]
    return sorted(shards, key=lambda shard: shard[0])


@pytest.mark.parametrize("seed", range(25))
def test_rules_stand_for_the_ranks_shards_and_number_the_groups_in_their_order(seed):
    dice = random.Random(seed)
    tensors = random_tensors(dice)
    island = random_island(dice, tensors)
    holders, groups = defaultdict(list), {}
    for rank, own in enumerate(island):
        for shard, _ in values_of(own):
            holders[list(tensors).index(shard.name), shard.offset, shard.size].append(rank)
    expected = [
        (*box, groups.setdefault(tuple(holders[box]), len(groups))) for box in sorted(holders)
    ]
    merged = agree(island)["layout"]
    assert spelt_out(merged) == expected
    assert merged["groups"] == list(map(list, groups))
    assert merged["rules"]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("identify", [state_id, frozen_id])
def test_an_id_depends_on_each_value_and_not_on_the_sharding(seed, identify):
    dice = random.Random(seed)
    tensors = random_tensors(dice)
    alone = identify([[by_rows(name, whole, 0, 1) for name, whole in tensors.items()]])
    assert identify(random_island(dice, tensors)) == alone
    changed = dice.choice(list(tensors.values())).view(-1)
    changed[dice.randrange(len(changed))] += 1
    assert identify(random_island(dice, tensors)) != alone


def test_replicas_read_each_frozen_value_once_between_them(monkeypatch):
    read, on_host = defaultdict(int), staging.on_host

    def counting(local, shard):
        read[threading.get_ident()] += shard.count
        return on_host(local, shard)

    monkeypatch.setattr(staging, "on_host", counting)
    monkeypatch.setattr(fingerprints, "VALUES_AT_ONCE", 4)
    whole = torch.randn(3, 5, 2)
    first = frozen_id([[by_rows("w", whole, 0, 1)]] * 3)
    assert list(read.values()) == [10] * 3
    for changed in torch.eye(30).view(30, 3, 5, 2):
        assert frozen_id([[by_rows("w", whole + changed, 0, 1)]] * 3) != first


@pytest.mark.parametrize("identify", [state_id, frozen_id])
def test_plain_tensors_that_may_be_shards_count_on_every_rank(identify):
    common, own = torch.randn(6), torch.randn(3, 6)

    def island(own):
        return [[by_rows("common", common, 0, 1, ()), by_rows("own", row, 0, 1, ())] for row in own]

    assert identify(island(own[[0, 0, 0]])) == identify(island(own[[0]]))
    assert identify(island(own[[0, 1, 1]])) == identify(island(own[[0, 1]]))
    changes = [0, *torch.eye(18).view(18, 3, 6)]
    assert len({identify(island(own + change)) for change in changes}) == len(changes)


def test_likely_partners_are_paired_only_where_they_differ():
    def rank(number):
        tensors = {
            "same": torch.ones(4),
            "own": torch.ones(4) * number,
            "ragged": torch.ones(1 + number),
        }
        return [replace(by_rows(n, t, 0, 1, ()), likely_partners=[0]) for n, t in tensors.items()]

    names = [each["name"] for each in agree([rank(0), rank(1)])["model"]["parameters"]]
    assert names == ["own@rank0", "own@rank1", "ragged@rank0", "ragged@rank1", "same"]
    with pytest.raises(ValueError, match="disagree on the shape of w"):
        agree([[by_rows("w", torch.ones(size), 0, 1)] for size in (2, 3)])


def hybrid_island(size, tensors):
    whole = torch.ones(size, 2)
    return [
        [by_rows(f"layers.{n}.weight", whole + n, rank // 2, size // 2) for n in range(tensors)]
        for rank in range(size)
    ]


def judge(island, store=None, spoil=lambda rank, shard: shard):
    """A checkpoint that was saved whole, and is loaded on `hybrid_island`."""
    seals = defaultdict(int)
    for shard, values in (pair for own in island[::2] for pair in values_of(own)):
        seals[shard.name] += staging.digest(values, shard)
    shapes = fingerprint_of([shard.shape for shard, _ in values_of(island[0])])
    total = sum(seals.values())

    def work(ranks):
        pair = [ranks.rank & ~1, ranks.rank | 1]
        loaded = [
            damage.Loaded(
                s.name,
                s.shape,
                pair,
                staging.digest(v, s),
                True,
                Checksums(total, shapes, seals[s.name]),
            )
            for s, v in values_of(island[ranks.rank])
        ]
        return damage.judge(ranks, lambda: [spoil(ranks.rank, each) for each in loaded])

    return on_ranks(len(island), work, store)


@pytest.mark.parametrize("work", [agree, state_id, frozen_id, judge])
def test_more_tensors_cost_the_store_no_more_on_more_ranks(work):
    def stored(size, tensors):
        work(hybrid_island(size, tensors), store := CountingStore())
        return sum(store.sizes)

    few_ranks, many_ranks = (stored(size, 120) - stored(size, 20) for size in (4, 16))
    assert many_ranks < 1.2 * few_ranks


@pytest.mark.parametrize(
    ("ranks", "own_sums", "complaint"),
    [
        ((), True, ""),
        ((3,), True, "different copies of the anchor or momentum of layers.1.weight"),
        ((2, 3), True, "the outer state of layers.1.weight does not match"),
        ((2, 3), False, "the anchor and momentum do not match"),
    ],
)
def test_sums_find_a_damaged_shard(ranks, own_sums, complaint):
    def spoil(rank, shard):
        hit = rank in ranks and shard.label == "layers.1.weight"
        checksums = shard.checksums if own_sums else shard.checksums._replace(own=0)
        return shard._replace(seal=shard.seal + hit, checksums=checksums)

    found, unchecked = judge(hybrid_island(4, 3), spoil=spoil)
    assert complaint in found and bool(found) == bool(complaint) and not unchecked


def test_shares_and_decisions_may_be_larger_than_a_value_of_a_tcp_store():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    text = "".join(map(str, range(1_500_000))) + "é"
    assert len(text) > 8 << 20

    def work(ranks):
        own = Ranks(dist.TCPStore("127.0.0.1", server.port), ranks.rank, ranks.size, 60)
        return own.agree("", lambda: text[ranks.rank :], lambda shares: shares[1])

    assert on_ranks(2, work) == text[1:]


def test_many_ranks_find_one_prefix():
    store = dist.HashStore()
    assert on_ranks(40, lambda ranks: fresh_prefix(store, ranks.rank, ranks.size, 60))


@pytest.mark.heavy
def test_torchs_own_placements_are_cells_of_grids(cluster):
    def listed(script):
        models = [each(toy.model(0, 0))[0] for each in (layouts.hsdp, layouts.fsdp_tp)]
        local = [local_parameter_of(p, n) for model in models for n, p in model.named_parameters()]
        return [shard for each in local for shard in each.shards if not census.cell_of(shard)]

    assert cluster.island("a", ranks=4).start(listed).of_each_rank() == [[]] * 4


@pytest.mark.parametrize(
    "tensors",
    [pytest.param(300, marks=pytest.mark.heavy), pytest.param(32_000, marks=pytest.mark.slow)],
)
def test_many_sharded_tensors_commit_rounds_with_a_plain_island(cluster, monkeypatch, tensors):
    """On real ranks, with a TCPStore. Each rank checks its weights."""

    def train(script, *arguments, size):
        many_tensors.train(*arguments, script.rank, size)
        return script.status().round

    monkeypatch.setattr("tests.support.cluster.DEADLINE_SECONDS", 900)
    pending = [
        cluster.launch(name, size, round_timeout=900).start(
            train, tensors, cluster.address, free_port(), size=size
        )
        for name, size in (("sharded", 4), ("plain", 1))
    ]
    assert [each.of_each_rank() for each in pending] == [[2] * 4, [2]]
