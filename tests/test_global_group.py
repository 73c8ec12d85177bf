"""The C++ process group over every rank of every island."""

import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script
from zeroband_ext import global_group

pytestmark = pytest.mark.usefixtures("torch_layer")

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
SHAPES = [(), (0,), (1,), (3, 5), (150_001,)]


def values(rank, shape, dtype):
    """Small whole numbers, so that every order of summing gives the same."""
    return torch.randint(0, 8, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def check_every_reduction(script):
    group = global_group()
    size, checked = group.size(), 0
    references = {
        "SUM": lambda stack: stack.sum(0),
        "AVG": lambda stack: stack.sum(0) / size,
        "MIN": lambda stack: stack.amin(0),
        "MAX": lambda stack: stack.amax(0),
    }
    for dtype in [*FLOATS, *INTEGERS, torch.bool]:
        for shape in SHAPES:
            stack = torch.stack([values(rank, shape, dtype).double() for rank in range(size)])
            for name, expected in references.items():
                if (dtype, name) != (torch.bool, "AVG"):
                    tensor = values(group.rank(), shape, dtype)
                    dist.all_reduce(tensor, getattr(ReduceOp, name), group)
                    torch.testing.assert_close(tensor, expected(stack).to(dtype), rtol=0, atol=0)
                    checked += 1
    return group.rank(), dist.get_rank(group), dist.get_world_size(group), checked


@pytest.mark.parametrize("shape", [(1, 1), (2, 1, 3)])
def test_all_reduce_of_every_dtype_and_operation(cluster, shape):
    islands = [cluster.island("abc"[i], n, min_islands=len(shape)) for i, n in enumerate(shape)]
    pending = [island.start(check_every_reduction) for island in islands]
    results = [result for each in pending for result in each.of_each_rank()]
    assert results == [(rank, rank, sum(shape), 195) for rank in range(sum(shape))]


def test_islands_of_one_and_two_ranks_get_the_same_bits_of_a_large_tensor(cluster):
    """The first sums in place after the commit, and the second copies. Both need two batches."""

    def noise(rank):
        return torch.randn(9_000_001, generator=torch.Generator().manual_seed(rank))

    def average(script, first):
        tensor = noise(first + dist.get_rank())
        dist.all_reduce(tensor, ReduceOp.AVG, global_group())
        return torch.equal(tensor, (noise(0) + (noise(1) + noise(2))) / 3)

    islands = [cluster.island(name, n, min_islands=2) for name, n in (("a", 1), ("b", 2))]
    pending = [island.start(average, first) for first, island in enumerate(islands)]
    assert [each.of_each_rank() for each in pending] == [[True], [True, True]]


def test_views_futures_broadcast_and_barrier(cluster):
    def calls(script):
        group = global_group()
        rank = group.rank()
        whole = torch.arange(24.0).view(4, 6) * (rank + 1)
        dist.all_reduce(whole[:, ::2].t(), group=group)
        expected = torch.arange(24.0).view(4, 6) * torch.tensor([10, rank + 1] * 3)
        toy.assert_identical(whole, expected)

        tensors = [torch.full((70_000,), float(rank + i), requires_grad=i == 0) for i in range(5)]
        works = [dist.all_reduce(each, group=group, async_op=True) for each in tensors]
        halves = [work.get_future().then(lambda done: done.value()[0] / 2) for work in works]
        assert [half.wait()[-1].item() for half in halves] == [3 + 2 * i for i in range(5)]
        assert works[0].wait() and works[0].is_completed()

        complex_ = torch.tensor([1 + 2j])
        dist.all_reduce(complex_, group=group)
        assert complex_.item() == 4 + 8j
        for root in range(4):
            tensor = torch.full((100_000,), rank)
            dist.broadcast(tensor, group=group, group_src=root)
            assert tensor.eq(root).all()
        dist.barrier(group)
        return works[0].contributors

    assert together(cluster.islands("ab", 2), calls) == [["a", "b"]] * 2


@pytest.mark.parametrize(("codec", "tolerance"), [("bf16", 0.03), ("int8", 0.04), ("INT4", 0.7)])
def test_a_codec_gives_every_rank_the_same(cluster, codec, tolerance):
    def noise(rank):
        return torch.randn(200_001, generator=torch.Generator().manual_seed(rank))

    def average(script):
        group = global_group(codec)
        tensor = noise(group.rank())
        dist.all_reduce(tensor, ReduceOp.AVG, group)
        return tensor

    results = together(cluster.islands("abc"), average)
    toy.assert_identical(*results)
    toy.assert_close(results[0], sum(map(noise, range(3))) / 3, tolerance)


def test_what_is_not_supported_is_refused_by_name(cluster):
    def misuse(script):
        group, one = global_group(), torch.ones(1)
        for cause, call in {
            "sparse": lambda: dist.all_reduce(one.to_sparse(), group=group),
            "PRODUCT": lambda: dist.all_reduce(one, ReduceOp.PRODUCT, group),
            "allgather": lambda: dist.all_gather([one, one.clone()], one, group),
            "reduce": lambda: dist.reduce(one, group=group, group_dst=0),
            "has 2 ranks": lambda: dist.broadcast(one, group=group, group_src=2),
            "with a codec": lambda: dist.all_reduce(one.int(), group=global_group("int8")),
            "one of fp32": lambda: global_group("int3"),
            "different calls": lambda: dist.all_reduce(torch.ones(group.rank() + 1), group=group),
        }.items():
            with pytest.raises((RuntimeError, TypeError, ValueError), match=cause):
                call()
        dist.all_reduce(one, group=group)
        return one.item()

    assert together(cluster.islands("ab"), misuse) == [2, 2]


def _average(script):
    group = global_group()
    tensor = torch.full((500_000,), float(ord(script.name) - ord("a")))
    work = dist.all_reduce(tensor, ReduceOp.AVG, group, async_op=True)
    work.wait()
    return tensor.unique().tolist(), work.contributors, group.rank(), group.size()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_result_covers_the_islands_present(cluster, fault):
    a, b, c = islands = cluster.islands("abc", heartbeat_timeout=2)
    assert together(islands, _average)[2] == ([1], ["a", "b", "c"], 2, 3)
    a.start(_average)
    waiting = b.start(_average)
    a.signal(fault)
    assert c.do(lambda _: global_group().size()) == 3
    eventually(lambda: c.do(Script.status).islands == ["b", "c"], "the loss")
    assert c.do(_average) == ([1.5], ["b", "c"], 1, 2)
    assert waiting.result() == ([1.5], ["b", "c"], 0, 2)


def test_a_lost_root_raises_and_leaves_the_tensor(cluster):
    def broadcast(script):
        tensor = torch.ones(3)
        with pytest.raises(dist.DistBackendError, match=r"root of broadcast.* has been lost"):
            dist.broadcast(tensor, group=global_group(), group_src=1)
        return tensor

    a, b = islands = cluster.islands("ab")
    together(islands, _average)
    b.kill()
    toy.assert_identical(a.do(broadcast), torch.ones(3))


def test_a_joiner_starts_at_the_next_call(cluster):
    def until_three(script):
        while len((result := _average(script))[1]) < 3:
            pass
        return result

    islands = cluster.islands("ab")
    together(islands, _average)
    results = together([*islands, cluster.island("c")], until_three)
    assert results == [([1], ["a", "b", "c"], rank, 3) for rank in range(3)]


def test_calls_go_between_rounds_and_pass_over_an_island_in_the_next(cluster):
    a, b = islands = cluster.islands("ab")
    together(islands, Script.join)
    together(islands, Script.rounds)
    assert together(islands, _average)[0][:2] == ([0.5], ["a", "b"])
    training = b.start(Script.rounds)
    assert a.do(_average)[:2] == ([0], ["a"])
    toy.assert_identical(a.do(Script.rounds), training.result())
    toy.assert_close(training.result(), reference.diloco(["ab"] * 2))


def test_ctrl_c_ends_a_wait(cluster):
    def wait(script):
        work = dist.barrier(global_group(), async_op=True)
        print("called", flush=True)
        work.wait()

    a, _ = islands = cluster.islands("ab")
    together(islands, _average)
    waiting = a.start(wait)
    a.await_log("called")
    a.signal(signal.SIGINT)
    with pytest.raises(RankError, match="KeyboardInterrupt"):
        waiting.result()
    a.do(Script.leave)


def test_a_callback_may_wait_for_a_later_call(cluster):
    """As torch's PowerSGD hook does."""

    def chain(script):
        def reduce(tensor):
            return dist.all_reduce(tensor, group=global_group(), async_op=True).get_future()

        time.sleep(0.2 * (script.name == "b"))  # So that a's callback is attached in time.
        first = reduce(torch.ones(3))
        return first.then(lambda done: reduce(done.value()[0]).wait()[0]).wait().tolist()

    assert together(cluster.islands("ab"), chain) == [[4, 4, 4]] * 2


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_is_late_for_the_first_call_does_not_cost_its_island(cluster, late):
    def average(script):
        time.sleep(3 * ((script.name, dist.get_rank()) == ("b", late)))
        return _average(script)[:2]

    islands = cluster.islands("ab", 2, heartbeat_timeout=2)
    together(islands, Script.join, layouts.ddp)
    assert together(islands, average) == [([0.5], ["a", "b"])] * 2
