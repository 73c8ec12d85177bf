"""Rounds against the single-process reference."""

import time

import pytest
import torch
import torch.distributed as dist

import zeroband_ext
from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, together
from tests.support.script import Script
from tests.support.story import BALLAST


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_islands_from_other_seeds_match_the_reference(cluster, names):
    islands = cluster.islands(names)
    for seed, island in enumerate(islands):
        island.start(Script.build, inner=toy.adam, seed=seed)
    expected = reference.DiLoCo(toy.model(0), names, toy.adam)
    for number in range(5):
        weights = together(islands, Script.train, 3)
        for name in names:
            for step in range(3 * number, 3 * number + 3):
                if step > 0 or name == "a":  # The others' first gradient is of other weights.
                    expected.step(name, step)
        expected.round(dict.fromkeys(names, 3))
        toy.assert_identical(*weights)
        toy.assert_close(weights[0], toy.weights_of(expected.anchor))
    status = islands[1].do(Script.status)
    assert (status.island, status.islands) == ("b", list(names))
    assert (status.round, status.global_step) == (5, 15)
    assert len({each.island_index for each in together(islands, Script.status)}) == len(names)
    assert not any(island.warnings for island in islands)


@pytest.mark.parametrize(
    ("codec", "bytes_each"), [("fp32", 4), ("bf16", 2), ("int8", 1), ("int4", 0.5)]
)
def test_every_codec_keeps_islands_identical(cluster, codec, bytes_each):
    ballast = 300_001
    islands = [
        cluster.island(name, ranks, codec=codec, min_islands=3)
        for name, ranks in zip("abc", (1, 2, 1), strict=True)
    ]
    for island, layout in zip(islands, (layouts.plain, layouts.fsdp2, layouts.plain), strict=True):
        island.start(Script.build, layout, ballast=ballast)
    for _ in range(3):
        weights = together(islands, Script.train, 3)
        toy.assert_identical(*weights)
    reference.assert_diloco(weights[0], ["abc"] * 3, codec)
    sent = sum(sum(s.bytes_sent for s in i.start(Script.status).of_each_rank()) for i in islands)
    assert sent == pytest.approx(3 * 4 * ballast * bytes_each, rel=0.06)


@pytest.mark.parametrize("codec", ["fp32", "int8"])
def test_every_chunk_is_weighted_by_steps(cluster, codec):
    steps = {"a": 1, "b": 4, "c": 2}
    islands = cluster.islands("abc", sync_every=10, codec=codec)
    together(islands, Script.join, ballast=BALLAST)
    expected = reference.DiLoCo(toy.model(0, BALLAST), "abc")
    for island in islands:
        island.do(Script.train, steps[island.name])
        for step in range(steps[island.name]):
            expected.step(island.name, step)
    together(islands, Script.sync)
    expected.round(steps)
    for weights in together(islands, Script.weights):
        expected.assert_anchor_is(weights, codec)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_follow_a_float32_anchor(cluster, dtype):
    islands = cluster.islands("ab")
    together(islands, Script.build, dtype=dtype)
    weights = together(islands, Script.train, 6)
    toy.assert_identical(*weights)
    anchors = islands[0].do(lambda script: script.optimizer.state_dict()["state"])
    for position, weight in enumerate(weights[0].values()):
        anchor = anchors[position]["zeroband_anchor"]
        assert anchor.dtype == torch.float32
        assert torch.equal(anchor.to(dtype), weight)
    toy.assert_close(
        {k: v.float() for k, v in weights[0].items()}, reference.diloco(["ab"] * 2), 0.03
    )


@pytest.mark.parametrize("overlap", [0, 1])
def test_awkward_parameters(cluster, overlap):
    def train(script, gradient):
        module = torch.nn.Module()
        module.empty = torch.nn.Parameter(torch.zeros(0, 3))
        module.scalar = torch.nn.Parameter(torch.tensor(1.0))
        module.transposed = torch.nn.Parameter(torch.arange(6.0).view(2, 3).t())
        module.tied = module.transposed
        optimizer = torch.optim.SGD(module.parameters(), lr=1)
        for _ in range(3 + overlap):
            for each in module.parameters():
                each.grad = gradient * torch.arange(1.0, each.numel() + 1).view(each.shape)
            optimizer.step()
        return toy.weights_of(module)

    a, b = cluster.islands("ab", overlap=overlap)
    pending = a.start(train, 1), b.start(train, 3)
    for weights, own in zip((each.result() for each in pending), (1, 3), strict=True):
        moved = 0.7 * 1.8 * 6 + overlap * own
        toy.assert_close(weights["scalar"], torch.tensor(1 - moved))
        expected = torch.arange(6.0).view(2, 3).t() - moved * torch.arange(1.0, 7).view(3, 2)
        toy.assert_close(weights["transposed"], expected)


@pytest.mark.parametrize("layout", [layouts.fsdp2, layouts.fsdp1, layouts.fsdp1_original])
def test_sync_weighs_by_steps_and_reaches_gathered_weights(cluster, layout):
    def evaluate_around_sync(script, steps):
        for _ in range(steps):
            script.step()
        x, _ = toy.batch("test", 0)
        with torch.no_grad():
            script.model(x)
            zeroband_ext.sync()
            return script.model(x)

    a, b = islands = cluster.islands("ab", ranks=2, sync_every=10)
    together(islands, Script.build, layout)
    outputs = a.start(evaluate_around_sync, 2), b.start(evaluate_around_sync, 5)
    expected = reference.DiLoCo(toy.model(), "ab")
    for name, steps in (("a", 2), ("b", 5)):
        for step in range(steps):
            expected.step(name, step)
    expected.round({"a": 2, "b": 5})
    for output in outputs:
        toy.assert_close(output.result(), expected.anchor(toy.batch("test", 0)[0]).detach())


@pytest.mark.parametrize("streaming", [{}, {"fragments": 2, "overlap": 1}])
def test_total_steps_ends_on_the_shared_model(cluster, streaming):
    islands = cluster.islands("ab", sync_every=4, total_steps=7, **streaming)
    together(islands, Script.build)
    toy.assert_identical(*together(islands, Script.train, 7))
    together(islands, Script.leave)
    assert "summary: " in islands[0].log
    assert "never shared" not in islands[0].log


@pytest.mark.parametrize(("fragments", "overlap"), [(1, 2), (2, 0), (2, 2)])
def test_streaming_matches_the_reference(cluster, fragments, overlap):
    period, steps = 6, 20
    islands = cluster.islands(
        "ab", ranks=2, sync_every=period, fragments=fragments, overlap=overlap
    )
    # The ballast outweighs all the rest, so it is one fragment of two.
    together(islands, Script.build, layouts.fsdp2, ballast=1000)
    weights = together(islands, Script.train, steps)

    expected = reference.DiLoCo(toy.model(0, 1000), "ab")
    everything = set(weights[0])
    parts = [everything] if fragments == 1 else [{"ballast"}, everything - {"ballast"}]
    gap = period // fragments
    for step in range(1, steps + 1):
        for name in "ab":
            expected.step(name, step - 1)
        if step % gap == 0:
            sent = expected.sent()
        if step >= gap and step % gap == overlap:
            expected.round({"a": 1, "b": 1}, sent, parts[(step // gap - 1) % fragments])
    for name, own in zip("ab", weights, strict=True):
        toy.assert_close(own, toy.weights_of(expected.models[name]))


def test_with_a_time_a_slow_island_takes_fewer_steps(cluster):
    def train(script, seconds):
        ends = []
        while len(ends) < 4:
            time.sleep(seconds)
            script.step()
            if zeroband_ext.status().round > len(ends):
                ends.append(script.steps)
        return ends, script.weights()

    a, b = islands = cluster.islands("ab", ranks=2, sync_every="600ms")
    together(islands, Script.build, layouts.ddp)
    pending = {"a": a.start(train, 0.01), "b": b.start(train, 0.2)}
    ends = {name: [0, *each.result()[0]] for name, each in pending.items()}
    assert ends["a"][-1] > ends["b"][-1]
    expected = reference.DiLoCo(toy.model(), "ab")
    for number in range(4):
        for name, own in ends.items():
            for step in range(own[number], own[number + 1]):
                expected.step(name, step)
        expected.round({name: own[number + 1] - own[number] for name, own in ends.items()})
    toy.assert_close(pending["b"].result()[1], toy.weights_of(expected.anchor))


def _train_by_time(script, seconds, rounds_after_the_join):
    """Returns the step at which each round ended here, by number, and the last weights."""
    now = zeroband_ext.status().round
    ends, joined_at = {}, now if script.name == "c" else None
    while joined_at is None or now < joined_at + rounds_after_the_join:
        time.sleep(seconds)
        script.step()
        if zeroband_ext.status().round > now:
            now += 1
            ends[now] = script.steps
            if joined_at is None and "c (no steps)" in script.last_round():
                joined_at = now
    return ends, script.weights()


def test_a_time_with_fragments_overlap_and_a_joiner_matches_the_reference(cluster):
    overlap, ballast = 2, 1000  # The ballast outweighs all the rest, so it is one fragment of two.
    cluster.settings |= {"sync_every": "400ms", "fragments": 2, "overlap": overlap}
    a, b = islands = cluster.islands("ab")
    together(islands, Script.join, ballast=ballast)
    pending = {"a": a.start(_train_by_time, 0.01, 4), "b": b.start(_train_by_time, 0.2, 4)}
    a.await_log("round 2 ")
    c = cluster.island("c", 2)
    c.start(Script.join, layouts.fsdp2, seed=1, ballast=ballast)
    pending["c"] = c.start(_train_by_time, 0.03, 4)
    ends = {name: each.result()[0] for name, each in pending.items()}
    assert max(ends["a"].values()) > max(ends["b"].values())

    expected = reference.DiLoCo(toy.model(0, ballast), "abc")
    parts = [{"ballast"}, expected.sent()["a"].keys() - {"ballast"}]
    taken = dict.fromkeys("abc", 0)
    sent_at = [dict(taken), dict(taken)]

    def advance(targets):
        for name, target in targets.items():
            for step in range(taken[name], target):
                expected.step(name, step)
        taken.update(targets)

    for number in ends["a"]:
        fragment = (number - 1) % 2
        begun = {name: own[number] - overlap for name, own in ends.items() if number in own}
        advance(begun)
        sent = expected.sent()
        advance({name: ends[name][number] for name in begun})
        steps = {name: begun[name] - sent_at[fragment][name] for name in begun}
        sent_at[fragment] |= begun
        expected.round(steps, sent, parts[fragment])
        if "c" not in begun:  # It will start from the anchor.
            expected.models["c"].load_state_dict(expected.anchor.state_dict())
    for name, each in pending.items():
        expected.assert_weights_are(name, each.result()[1])


def _explicit(script, steps, saved=None):
    script.model, script.share = layouts.ddp(toy.model())
    script.dtype = torch.float32
    diloco = zeroband_ext.DiLoCo(script.model.parameters(), sync_every=4, outer_lr=0.5)
    if saved:
        script.steps, weights, state = saved[script.name]
        script.model.module.load_state_dict(weights)
        diloco.load_state_dict(state)
    while script.steps < steps:
        script.backward()
        with torch.no_grad():
            for parameter in script.model.parameters():
                parameter -= 0.05 * parameter.grad
        script.model.zero_grad()
        diloco.step()
        script.steps += 1
    return script.steps, script.weights(), diloco.state_dict()


def test_the_explicit_class_trains_and_resumes(cluster):
    saved = dict(zip("ab", together(cluster.islands("ab", 2), _explicit, 6), strict=True))
    cluster.kill_all()
    results = together(cluster.islands("ab", 2), _explicit, 12, saved)
    expected = reference.DiLoCo(toy.model(), "ab", lr=0.5).train(["ab"] * 3, period=4)
    for _, weights, _ in results:
        toy.assert_close(weights, expected)


def test_ranks_that_disagree_on_the_round_are_told(cluster):
    def disagree(script):
        script.join()
        for _ in range(dist.get_rank() + 1):
            script.step()
        zeroband_ext.sync()

    with pytest.raises(RankError, match="the ranks of this island disagree"):
        cluster.island("a", 2, min_islands=1).do(disagree)
