"""A hook call is not always a training step, and parameters are not always where they were."""

import os

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

import zeroband_ext
from tests.support import layouts, linear, reference, toy
from tests.support.cluster import RankError, together
from tests.support.script import Script


def assert_two_rounds(cluster, function, inner=toy.sgd, ranks=1):
    islands = cluster.islands("ab", ranks)
    for weights in together(islands, function):
        toy.assert_close(weights, reference.diloco(["ab"] * 2, inner))
    assert [each.global_step for each in together(islands, Script.status)] == [6, 6]
    assert not any(island.warnings for island in islands)


def test_a_templates_dummy_step_is_not_counted_and_joins_nothing(cluster):
    def train(script):
        script.build(layouts.fsdp2, seed=7)
        get_state_dict(script.model, script.optimizer)
        with torch.no_grad():
            for name, weight in toy.model().named_parameters():
                local = script.model.get_parameter(name).to_local()
                local.copy_(weight.chunk(2)[script.rank] if len(local) else local)
        for _ in range(6):
            script.step()
            get_state_dict(script.model, script.optimizer)
        return script.weights()

    assert_two_rounds(cluster, train, ranks=2)


def test_a_real_step_at_lr_zero_counts(cluster):
    def train(script):
        script.build(inner=lambda parameters: torch.optim.SGD(parameters, lr=0))
        script.train(3)
        return script.status().round

    assert together(cluster.islands("ab"), train) == [1, 1]


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Container(torch.optim.Optimizer):
    def __init__(self, parameters):
        parameters = list(parameters)
        self.pair = toy.Pair(parameters)
        super().__init__(parameters, {})

    def step(self, closure=None):
        self.pair.step()


def _subclass(parameters):
    parameters = list(parameters)
    toy.sgd(parameters)  # Hooks the base class's step too.
    return Subclass(parameters, lr=0.05)


@pytest.mark.parametrize("inner", [_subclass, Container, toy.Pair])
def test_several_hook_calls_are_one_step(cluster, inner):
    def train(script):
        script.build(inner=inner)
        return script.train(6)

    assert_two_rounds(cluster, train)


def test_optimizers_at_different_rates(cluster):
    def steps(model, parts, name, first, count):
        for step in range(first, first + count):
            x, y = toy.batch(name, step)
            toy.loss(model(x), y).backward()
            for part in parts if step % 3 == 1 else parts[:1]:
                part.step()
                part.zero_grad()
            parts[1].zero_grad()

    def train(script):
        script.build(inner=toy.Pair)
        steps(script.model, script.optimizer.parts, script.name, 0, 6)
        return script.weights(), script.status().round

    expected = reference.DiLoCo(toy.model(), "ab", toy.Pair)
    for first in (0, 3):
        for name in "ab":
            steps(expected.models[name], expected.inner[name].parts, name, first, 3)
        expected.round({"a": 3, "b": 3})
    for weights, rounds in together(cluster.islands("ab"), train):
        assert rounds == 2
        toy.assert_close(weights, toy.weights_of(expected.anchor))


def test_closures_reordered_groups_and_a_step_that_raises(cluster):
    def train(script):
        script.build()
        order = -1 if script.name == "b" else 1
        script.optimizer = toy.sgd(list(script.model.parameters())[::order])
        for step in range(6):
            with pytest.raises(ZeroDivisionError):
                script.optimizer.step(lambda: 1 / 0)
            script.optimizer.step(lambda: script.backward(step))  # noqa: B023
            script.optimizer.zero_grad()
        return script.weights()

    assert_two_rounds(cluster, train)


@pytest.mark.launching
def test_a_compiled_optimizer_step(cluster):
    def train(script):
        script.build()
        step = torch.compile(lambda: script.optimizer.step(), backend="eager")
        for key in range(6):
            script.backward(key)
            step()
            script.optimizer.zero_grad()
        return script.weights()

    assert_two_rounds(cluster, train)


@pytest.mark.parametrize("how", ["group", "unfreeze", "optimizer"])
def test_parameters_that_are_trained_later(cluster, how):
    def train(script):
        script.build()
        head = script.model.head.requires_grad_(False)
        everything = list(script.model.parameters())
        script.optimizer = toy.sgd(everything if how == "unfreeze" else everything[:-2])
        script.train(4)
        head.requires_grad_(True)
        if how == "group":
            script.optimizer.add_param_group({"params": head.parameters()})
        elif how == "optimizer":
            script.optimizer = toy.sgd(everything)
        return script.train(5)

    expected = reference.DiLoCo(toy.model(), "ab")
    for step in range(9):
        for name in "ab":
            expected.models[name].head.requires_grad_(step >= 4)
            expected.step(name, step)
        if step % 3 == 2:
            expected.round({"a": 3, "b": 3})
    for weights in together(cluster.islands("ab"), train):
        toy.assert_close(weights, toy.weights_of(expected.anchor))


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_that_overflows_on_one_island(cluster, fused):
    def train(script):
        script.build(layouts.ddp, lambda parameters: torch.optim.AdamW(parameters, fused=fused))
        scaler = torch.amp.GradScaler("cpu")
        while script.status().round < 2:
            x, y = script.batch()
            spoilt = torch.inf if (script.name, script.steps, script.rank) == ("b", 1, 1) else 1
            scaler.scale(toy.loss(script.model(x), y) * spoilt).backward()
            scaler.step(script.optimizer)
            scaler.update()
            script.optimizer.zero_grad()
            script.steps += 1
        return script.steps, script.weights()

    (steps_a, a), (steps_b, b) = together(cluster.islands("ab", 2), train)
    assert (steps_a, steps_b) == (6, 6 if fused else 7)
    toy.assert_identical(a, b)


@pytest.mark.parametrize("same_base", [True, False])
def test_traffic_follows_what_trains_and_frozen_weights_are_compared(cluster, same_base):
    def train(script, layout):
        def frozen(model):
            model.ballast.requires_grad_(False)
            model.ballast[-1] += 0 if same_base else ord(script.name)
            return layout(model)

        script.build(frozen, ballast=1_000_000)
        script.train(6)
        return script.status().bytes_sent

    a, b = cluster.island("a"), cluster.island("b", 2)
    b.start(train, layouts.fsdp2)
    assert a.do(train, layouts.plain) < 10_000
    assert ("the frozen weights of this island differ from those of b" in a.log) != same_base


def test_buffers_stay_local(cluster):
    def train(script):
        script.build()
        script.model.head = torch.nn.Sequential(torch.nn.BatchNorm1d(2), script.model.head)
        script.optimizer = toy.sgd(script.model.parameters())
        return script.train(3)

    a, b = together(cluster.islands("ab"), train)
    assert [name for name in a if not torch.equal(a[name], b[name])] == [
        "head.0.running_mean",
        "head.0.running_var",
    ]


@pytest.mark.parametrize("openly", [True, False])
def test_rewritten_weights_are_never_silent(cluster, openly):
    def train(script):
        script.build()
        script.train(4)
        if openly:
            script.model.load_state_dict(toy.model().state_dict())
        else:
            script.model.head.weight.data += 30
        script.optimizer.param_groups[0]["lr"] = 0
        script.train(2)

    island = cluster.island("a", min_islands=1)
    island.do(train)
    assert len(island.warnings) == 1 and "rewritten" in island.warnings[0]


def test_bare_tensors_are_matched_by_position_with_a_log_line(cluster):
    def train(script):
        weight = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1)
        for _ in range(3):
            weight.grad = torch.full((2,), 1.0 if script.name == "a" else 3.0)
            optimizer.step()
        return weight.detach()

    a, _ = islands = cluster.islands("ab")
    toy.assert_close(together(islands, train), [torch.full((2,), -0.7 * 1.8 * 6)] * 2)
    assert "match them by position" in a.log


def test_a_complex_parameter_is_refused_by_name(cluster):
    def train(script):
        module = torch.nn.Linear(1, 1, dtype=torch.complex64)
        toy.sgd(module.parameters()).step()

    with pytest.raises(RankError, match=r"weight is torch\.complex64"):
        cluster.island("a", 2).do(train)


@pytest.mark.parametrize("gradients", ["none", "zeros"])
def test_a_call_without_a_real_gradient_joins_nothing_whatever_it_is_called(cluster, gradients):
    def train(script):
        script.build(layouts.ddp, seed=7)
        for each in script.model.parameters() if gradients == "zeros" else ():
            each.grad = torch.zeros_like(each)
        script.optimizer.step()
        script.model.module.load_state_dict(toy.model().state_dict())
        return script.train(6)

    assert_two_rounds(cluster, train, ranks=2)


def test_a_first_step_counts_on_a_rank_that_was_dealt_only_zeros(cluster):
    def train(script):
        model = linear.Model(sizes={f"stage{script.rank}": (3,)})
        optimizer = linear.sgd(model.parameters())
        for step in range(3):
            (model(script.name, step) * (step > 0 or script.rank == 1)).backward()
            optimizer.step()
        return script.status().round

    assert cluster.island("a", 2, min_islands=1).start(train).of_each_rank() == [1, 1]


def test_an_island_that_takes_other_weights_keeps_its_gradients_for_the_script(cluster):
    def train(script):
        script.build(seed=ord(script.name))
        script.backward()
        script.optimizer.step()
        return all(each.grad.any() for each in script.model.parameters())

    assert together(cluster.islands("ab"), train) == [True, True]


@pytest.mark.parametrize(
    ("layout", "ranks", "mode"),
    [(layouts.plain, 1, "diloco"), (layouts.fsdp2, 2, "diloco"), (layouts.plain, 1, "ddp")],
)
def test_an_optimizer_for_each_parameter_that_steps_in_the_backward_pass(
    cluster, layout, ranks, mode
):
    def train(script):
        script.build(layout)
        script.optimizer = None
        steppers = {each: toy.sgd([each]) for each in script.model.parameters()}
        for each in steppers:
            each.register_post_accumulate_grad_hook(
                lambda p: steppers[p].step() or steppers[p].zero_grad()
            )
        for step in range(6):
            script.backward(step)
        return script.weights(), script.status().global_step

    (a, steps), (b, _) = together(cluster.islands("ab", ranks, mode=mode), train)
    toy.assert_identical(a, b)
    assert steps == 6
    if mode == "ddp":
        toy.assert_close(a, reference.data_parallel(["ab"] * 6, toy.sgd))
    elif ranks == 1:
        toy.assert_close(a, reference.diloco(["ab"] * 2))


def test_an_optimizers_own_hook_sees_the_weights_after_the_round(cluster):
    def train(script):
        script.build()
        seen = []
        script.optimizer.register_step_post_hook(
            lambda *_: seen.append(toy.weights_of(script.model))
        )
        script.train(6)
        return seen[-1]

    assert_two_rounds(cluster, train)


def test_ranks_with_uneven_inputs_under_join(cluster):
    def train(script):
        script.build(layouts.ddp)
        for _ in range(2):
            with script.model.join():
                for _ in range(2 + 4 * script.rank):
                    script.step()
        return script.weights(), script.status().global_step

    pending = [island.start(train) for island in cluster.islands("ab", 2)]
    results = [result for each in pending for result in each.of_each_rank()]
    toy.assert_identical(*(weights for weights, _ in results))
    assert [steps for _, steps in results] == [12] * 4


def test_a_step_in_a_cuda_graph_is_refused_by_name_and_the_recipe_works(cluster):
    def capture(script, explicit):
        script.build()
        outer = zeroband_ext.DiLoCo(script.model) if explicit else None
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        script.step()
        return outer is not None

    with pytest.raises(RankError, match=r"captured in a CUDA graph.*DiLoCo\(model\)"):
        cluster.island("a", min_islands=1).do(capture, explicit=False)
    assert cluster.island("b", min_islands=1).do(capture, explicit=True)


def test_a_remade_optimizer_that_is_primed_takes_no_step_by_it(cluster):
    def train(script):
        script.build(layouts.ddp)
        script.train(2)
        script.optimizer = toy.sgd(script.model.parameters())
        for each in script.model.parameters():
            each.grad = torch.zeros_like(each)
        script.optimizer.step()
        return script.train(4)

    assert_two_rounds(cluster, train, ranks=2)


def test_a_step_in_a_forked_child_is_refused_by_name(cluster):
    def fork(script):
        script.build()
        script.backward()
        if (child := os.fork()) == 0:
            try:
                script.optimizer.step()
            except RuntimeError as error:
                os._exit(7 * ("in a forked child" in str(error)))
            finally:
                os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert cluster.island("a", min_islands=1).do(fork) == 7
