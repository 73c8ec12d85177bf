"""Whatever a script does inside its island, the run follows the reference."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script

ROUNDS = 3


@pytest.mark.parametrize(
    ("layout", "ranks", "inner"),
    [
        (layouts.ddp, 2, toy.adam),
        (layouts.ddp, 3, toy.zero),
        (layouts.replicate, 2, toy.adam),
        (layouts.compiled, 2, toy.adam),
        (layouts.fsdp1, 3, toy.adam),
        (layouts.fsdp1_original, 3, toy.adam),
        (layouts.fsdp1_hybrid, 4, toy.adam),
        (layouts.fsdp2, 3, toy.adam),
        (layouts.fsdp2_meta, 2, toy.adam),
        (layouts.fsdp2_offload, 2, toy.adam),
        (layouts.hsdp, 4, toy.adam),
        (layouts.tp, 2, toy.adam),
        (layouts.sequence, 2, toy.adam),
        (layouts.fsdp_tp, 4, toy.adam),
        (layouts.fsdp_tp, 8, toy.adam),
        (layouts.hsdp_tp, 8, toy.adam),
    ],
)
def test_a_layout_trains_beside_a_plain_island(cluster, layout, ranks, inner):
    """It starts from other weights, so its state also comes from the plain island's tiles."""
    a, b = islands = cluster.island("a"), cluster.island("b", ranks)
    a.start(Script.build, inner=toy.adam)
    b.start(Script.build, layout, inner, seed=1)
    weights = together(islands, Script.train, 3 * ROUNDS)
    expected = reference.DiLoCo(toy.model(), "ab", toy.adam)
    for step in range(3 * ROUNDS):
        for name in "ab" if step else "a":
            expected.step(name, step)
        if step % 3 == 2:
            expected.round({"a": 3, "b": 3})
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], toy.weights_of(expected.anchor))
    assert a.warnings == b.warnings == []


def test_weights_at_an_odd_address(cluster):
    """As from_pretrained leaves them, mapped from a file whose header has an odd length."""

    def mapped(model):
        for each in model.parameters():
            moved = torch.frombuffer(bytearray(each.nbytes + 1), dtype=each.dtype, offset=1)
            each.data = moved.view_as(each).copy_(each.detach())
        return layouts.plain(model)

    islands = cluster.islands("ab")
    together(islands, Script.build, mapped, ballast=20_000)
    weights = together(islands, Script.train, 3 * ROUNDS)
    toy.assert_identical(*weights)
    reference.assert_diloco(weights[0], ["ab"] * ROUNDS)


def test_unlike_islands_in_one_run(cluster):
    shapes = {"a": (1, layouts.plain), "b": (3, layouts.fsdp2), "c": (4, layouts.fsdp_tp)}
    islands = [cluster.island(name, ranks, min_islands=3) for name, (ranks, _) in shapes.items()]
    for island in islands:
        island.start(Script.build, shapes[island.name][1], toy.adam, ballast=200_000)
    weights = together(islands, Script.train, 3 * ROUNDS)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.diloco(["abc"] * ROUNDS, toy.adam, 200_000))


@pytest.mark.launching
def test_a_model_compiled_by_inductor(cluster):
    """Its kernels must go on reading the weights that rounds write."""

    def compiled(model):
        return torch.compile(layouts.ddp(model)[0], backend="inductor"), layouts.WHOLE_BATCH

    def compile_ahead(script):
        script.build(compiled)
        script.backward()
        script.optimizer.zero_grad()

    cache = {"TORCHINDUCTOR_CACHE_DIR": str(cluster.folder / "inductor")}
    a, b = islands = cluster.island("a"), cluster.island("b", environment=cache)
    a.do(Script.build)
    b.do(Script.status)
    eventually(b.start(compile_ahead).done, "the compiler", seconds=600)
    weights = together(islands, Script.train, 3 * ROUNDS)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.diloco(["ab"] * ROUNDS))
    assert list((cluster.folder / "inductor").glob("**/*.so"))


def test_mixed_precision(cluster):
    islands = cluster.islands("ab", 2)
    together(islands, Script.build, layouts.fsdp2_mixed)
    weights = together(islands, Script.train, 3 * ROUNDS)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.diloco(["ab"] * ROUNDS), 0.02)


def test_gradient_accumulation(cluster):
    def accumulate(script):
        script.build(layouts.ddp)
        for step in range(3 * ROUNDS):
            (x0, x1), (y0, y1) = (each.chunk(2) for each in script.batch(step))
            with script.model.no_sync():
                (toy.loss(script.model(x0), y0) / 2).backward()
            (toy.loss(script.model(x1), y1) / 2).backward()
            script.optimizer.step()
            script.optimizer.zero_grad()
        return script.weights()

    for weights in together(cluster.islands("ab", 2), accumulate):
        toy.assert_close(weights, reference.diloco(["ab"] * ROUNDS))


def _pipeline(script, keep_names):
    """Renumbered, both stages have a "0.up.weight" of one shape."""
    model = toy.model()
    parts = (
        [("first", model.first)]
        if script.rank == 0
        else [("second", model.second), ("head", model.head)]
    )
    module = nn.Sequential()
    for number, (name, part) in enumerate(parts):
        module.add_module(name if keep_names else str(number), part)
    del model
    schedule = ScheduleGPipe(PipelineStage(module, script.rank, 2, script.device), 2, toy.loss)
    optimizer = toy.sgd(module.parameters())
    for step in range(3 * ROUNDS):
        x, y = toy.batch(script.name, step)
        schedule.step(x) if script.rank == 0 else schedule.step(target=y)
        optimizer.step()
        optimizer.zero_grad()
    return {f"{name}.{k}": v for name, part in parts for k, v in toy.weights_of(part).items()}


@pytest.mark.parametrize("keep_names", [True, False])
def test_pipeline_stages(cluster, keep_names):
    a, b = cluster.island("a", 2), cluster.island("b", 1 if keep_names else 2)
    stages = a.start(_pipeline, keep_names)
    if keep_names:
        b.start(Script.build)
        b.do(Script.train, 3 * ROUNDS)
    else:
        b.do(_pipeline, keep_names)
    first, second = stages.of_each_rank()
    toy.assert_close({**first, **second}, reference.diloco(["ab"] * ROUNDS))


def test_a_pairing_that_cannot_work_is_refused(cluster):
    a = cluster.island("a", min_islands=1)
    a.do(Script.join)
    with pytest.raises(RankError, match="may be a replica or a shard"):
        cluster.island("b", 2).do(Script.join)
    toy.assert_close(a.do(Script.train, 3), reference.diloco(["a"]))


def test_hand_made_shards_beside_tensor_parallelism_stay_apart(cluster):
    def with_own_values(model):
        model.ballast.data += dist.get_rank()
        return layouts.tp(model)

    def train(script):
        script.build(with_own_values, ballast=4)
        script.train(3)
        return script.model.ballast.detach()

    a, b = cluster.islands("ab", 2)
    pending = a.start(train), b.start(train)
    first, second = pending[0].of_each_rank()
    toy.assert_identical([first, second], pending[1].of_each_rank())
    toy.assert_close(second - first, torch.ones(4), 0.1)


def test_replicas_put_no_more_bytes_on_the_wire(cluster):
    a, b = islands = cluster.island("a", 1), cluster.island("b", 4)
    together(islands, Script.build, layouts.ddp, ballast=500_000)
    together(islands, Script.train, 6)
    by_rank = [each.bytes_sent for each in b.start(Script.status).of_each_rank()]
    assert sum(by_rank) == a.do(Script.status).bytes_sent
    assert min(by_rank) > 0
