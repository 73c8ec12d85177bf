"""The audit stops what would be silently wrong, mends what it can, and lets right scripts go on."""

import copy

import pytest
import torch
from torch import nn

import zeroband_ext
from tests.support import layouts, linear, toy
from tests.support.cluster import RankError, together
from tests.support.script import Script
from zeroband_ext._session import process_state


class HiddenMasters(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.arrays = {id(p): p.detach().numpy().copy() for p in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            self.arrays[id(each)] -= linear.LR * each.grad.numpy()
            each.copy_(torch.from_numpy(self.arrays[id(each)]))


def undo_in_the_optimizer(script):
    model = linear.Model()
    optimizer = HiddenMasters(model.parameters())
    for script.steps in range(12):
        linear.train(model, optimizer, script.name, range(script.steps, script.steps + 1))


def undo_in_the_script(script):
    model = linear.Model()
    optimizer, truth = linear.sgd(model.parameters()), linear.weights_of(model)
    for script.steps in range(12):
        model(script.name, script.steps).backward()
        optimizer.step()
        for name, each in model.named_parameters():
            each.data.copy_(truth[name].sub_(each.grad, alpha=linear.LR))
        optimizer.zero_grad()


def never_copy_one_master_back(script):
    """The masters are transposed and scaled, so they match no parameter."""
    model = linear.Model()
    masters = {name: 2 * each.detach().t().clone() for name, each in model.named_parameters()}
    optimizer = linear.sgd([masters["first"], masters["second"]])
    for script.steps in range(12):
        model(script.name, script.steps).backward()
        for name, each in model.named_parameters():
            masters[name].grad = each.grad.t()
        optimizer.step()
        masters["third"].sub_(masters["third"].grad, alpha=linear.LR)
        for name, each in model.named_parameters():
            each.data.copy_(masters[name].t() / 2)
        model.zero_grad()


def update_by_hand(script):
    model = linear.Model()
    for script.steps in range(12):
        model(script.name, script.steps).backward()
        for each in model.parameters():
            each.data -= linear.LR * each.grad
        model.zero_grad()


WRONG = {
    undo_in_the_optimizer: r"change to (first|second|third) was undone.*optimizer\.state",
    undo_in_the_script: r"change to (first|second|third) was undone",
    never_copy_one_master_back: r"third differs between this island and [ab] just after a round",
    update_by_hand: r"first is being trained, but no optimizer step.*DiLoCo\(model\)",
}


@pytest.mark.parametrize("script", WRONG)
def test_a_wrong_script_stops_within_two_rounds_or_warns_if_told_to(cluster, script):
    islands = cluster.islands("ab", sync_every=4)
    for pending in [island.start(script) for island in islands]:
        with pytest.raises(RankError, match=WRONG[script] + ".*ZEROBAND_CHECK=warn"):
            pending.result()
    assert all(steps <= 9 for steps in together(islands, lambda script: script.steps))
    cluster.kill_all()
    islands = cluster.islands("ab", sync_every=4, check="warn")
    together(islands, script)
    assert all(island.await_log("WARNING.*" + WRONG[script]) for island in islands)


def test_a_replica_that_a_round_writes_wrongly_stops_its_own_island(cluster):
    a, b = islands = cluster.island("a"), cluster.island("b", 2)
    together(islands, Script.build, layouts.ddp)
    together(islands, Script.train, 3)

    def spoil_writes(script):
        trainer = process_state.current.trainer
        write = trainer._write

        def write_wrongly(*arguments):
            write(*arguments)
            script.model.module.first.up.weight.data += script.rank

        trainer._write = write_wrongly

    b.do(spoil_writes)
    training = a.start(Script.train, 9)
    with pytest.raises(RankError, match="differs between the ranks of this island"):
        b.do(Script.train, 6)
    training.result()


def test_unmatched_masters_that_are_all_copied_back_go_on(cluster):
    def train(script):
        model = linear.Model()
        masters = {name: -each.detach().t().clone() for name, each in model.named_parameters()}
        optimizer = linear.sgd(masters.values())
        for step in range(9):
            model(script.name, step).backward()
            for name, each in model.named_parameters():
                masters[name].grad = -each.grad.t()
            optimizer.step()
            for name, each in model.named_parameters():
                each.data.copy_(-masters[name].t())
            model.zero_grad()
        return linear.weights_of(model)

    toy.assert_close(together(cluster.islands("ab"), train), [linear.after(3)] * 2, 1e-4)


def test_a_parameter_that_is_updated_by_hand_beside_an_optimizer_joins_the_rounds(cluster):
    def train(script):
        model = linear.Model()
        optimizer = linear.sgd([model.first, model.second])
        for step in range(9):
            model(script.name, step).backward()
            model.third.data -= linear.LR * model.third.grad
            optimizer.step()
            model.zero_grad()
        return linear.weights_of(model)

    a, b = together(cluster.islands("ab"), train)
    toy.assert_identical(a, b)
    toy.assert_close(a["first"], linear.after(3)["first"], 1e-4)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("rate", [0.1, 1], ids=["teacher", "target network"])
def test_weights_that_follow_the_trained_ones_are_left_alone(cluster, frozen, rate):
    def train(script):
        both = nn.ModuleDict({"student": linear.Model()})
        both["teacher"] = copy.deepcopy(both.student).requires_grad_(not frozen)
        optimizer, average = linear.sgd(both.student.parameters()), linear.weights_of(both.teacher)
        for step in range(9):
            weights = linear.train(both.student, optimizer, script.name, range(step, step + 1))
            for name, each in both.teacher.named_parameters() if rate < 1 or step % 4 == 0 else ():
                each.data.lerp_(weights[name], rate)
                average[name].lerp_(weights[name], rate)
        toy.assert_identical(linear.weights_of(both.teacher), average)
        return weights

    islands = cluster.islands("ab")
    for weights in together(islands, train):
        toy.assert_close(weights, linear.after(3), 1e-4)
    assert not any(island.warnings for island in islands)


class Sign(torch.optim.Optimizer):
    """Near the optimum its steps are as large as a round's change, and point back."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad.sign(), alpha=0.05)


class Plain(Sign):
    """Each step goes halfway to the optimum of the island's own batch."""

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad, alpha=1 / 16)


def clamp(model):
    for each in model.parameters():
        each.clamp_(-0.1, 0.1)


def normalise(model):
    for each in model.parameters():
        each /= each.norm()


def prune(model):
    for each in model.parameters():
        each.view(-1)[::2] = 0


def add_noise(model):
    for each in model.parameters():
        each += (
            torch.randn(each.shape, generator=torch.Generator().manual_seed(id(model) % 99)) / 50
        )


@pytest.mark.parametrize("period", [1, 4])
def test_edits_and_restless_optimizers_go_on(cluster, period):
    def train(script, edit, make):
        model = linear.Model()
        optimizer = make(model.parameters())
        for step in range(16 * period):
            decay = sum(each.square().sum() for each in model.parameters())
            (model(script.name, step) + 4 * decay).backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = linear.weights_of(model)
            with torch.no_grad():
                edit(model)
        return weights

    islands = cluster.islands("ab", sync_every=period)
    for edit in (clamp, normalise, prune, add_noise, id):
        for make in (linear.sgd, Sign, Plain):
            toy.assert_identical(*together(islands, train, edit, make))


def test_a_frozen_weight_that_an_adapter_is_merged_into_becomes_the_mean(cluster):
    def train(script):
        model = linear.Model()
        model.first.requires_grad_(False)
        optimizer = linear.sgd([model.second, model.third])
        linear.train(model, optimizer, script.name, 4)
        model.first += linear.noise(script.name, shape=(6, 8))
        return linear.train(model, optimizer, script.name, range(4, 6))

    merged = sum(linear.noise(name, shape=(6, 8)) for name in "ab") / 2
    expected = linear.after(2) | {"first": linear.Model().first.detach() + merged}
    a, b = together(cluster.islands("ab"), train)
    toy.assert_identical(a, b)
    toy.assert_close(a, expected, 1e-4)


def with_buffers(script):
    model = linear.Model()
    model.register_buffer("projection", linear.noise(script.name, shape=(3, 2)))
    model.register_buffer("order", torch.tensor([2**40 + ord(script.name), 1]))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("table", torch.zeros(5000))
    model.register_buffer("scratch", torch.tensor(float(ord(script.name))), persistent=False)
    script.model, script.optimizer = model, linear.sgd(model.parameters())


def move_buffers(script, steps):
    for step in range(steps):
        script.model.table = script.model.table.clone()
        script.model.table[17] += ord(script.name) + script.rank
        linear.train(script.model, script.optimizer, script.name, range(step, step + 1))
    return dict(script.model.named_buffers())


def test_local_buffers_that_differ_are_named_once(cluster):
    islands = cluster.islands("ab")
    together(islands, with_buffers)
    together(islands, move_buffers, 6)
    (warning,) = islands[0].warnings
    assert ": order, projection, table. " in warning and "ZEROBAND_BUFFERS=shared" in warning


@pytest.mark.parametrize("settings", [{}, {"overlap": 1, "total_steps": 6}, {"mode": "ddp"}])
def test_shared_buffers_start_equal_and_are_averaged_with_no_momentum(cluster, settings):
    islands = cluster.islands("ab", buffers="shared", **settings)
    together(islands, with_buffers)
    a, b = together(islands, move_buffers, 6)
    assert (a.pop("scratch"), b.pop("scratch")) == (97, 98)
    toy.assert_identical(a, b)
    toy.assert_identical(a["projection"], linear.noise("a", shape=(3, 2)))
    assert a["order"].tolist() == [2**40 + 97, 1] and a["mask"].tolist() == [0, -torch.inf]
    assert a["table"][17] == 97 + 5 * 97.5  # The first step's is a's, as the start.
    assert not any(island.warnings for island in islands)


@pytest.mark.parametrize("ranks", [1, 2])
def test_shared_buffers_that_have_no_mean_are_one_islands(cluster, ranks):
    def train(script):
        model = linear.Model()
        sign = (-1) ** (ord(script.name) + script.rank)
        for name in ("u", "weight_mask", "count"):
            model.register_buffer(name, torch.zeros(2))
        optimizer = toy.sgd(model.parameters())
        for step in range(6):
            model.u.copy_(sign * torch.tensor([0.6, 0.8]).roll(step // 3))
            model.weight_mask.copy_(torch.tensor([sign > 0, sign < 0]).roll(step // 3))
            model.count.fill_(ord(script.name) + step)
            linear.train(model, optimizer, script.name, range(step, step + 1))
        return dict(model.named_buffers())

    a, b = together(cluster.islands("ab", ranks, buffers="shared"), train)
    toy.assert_identical(a, b)
    toy.assert_identical(a["u"].abs(), torch.tensor([0.8, 0.6]))
    assert sorted(a["weight_mask"].tolist()) == [0, 1] and a["count"].tolist() == [102.5] * 2


def test_a_joiner_of_another_shape_gets_the_shared_buffers(cluster):
    def build(script, layout, seed):
        def with_norm(model):
            model.head = nn.Sequential(nn.BatchNorm1d(2), model.head)
            model.register_buffer("fixed", linear.noise(seed, shape=(4,)))
            return layout(model)

        script.join(with_norm, seed=seed)

    cluster.settings["buffers"] = "shared"
    a = cluster.island("a", min_islands=1)
    a.start(build, layouts.plain, 0)
    a.do(Script.rounds)
    b = cluster.island("b", 2)
    b.start(build, layouts.fsdp2, 1)
    last = a.do(Script.until_joined_by, "b") + 1
    first, second = together([a, b], Script.rounds_until, last)
    toy.assert_identical(first, second)
    toy.assert_identical(first["fixed"], linear.noise(0, shape=(4,)))


@pytest.mark.parametrize("synced", [False, True])
def test_a_change_after_each_step_that_differs_between_islands_is_named(cluster, synced):
    def train(script):
        model = linear.Model()
        optimizer, mask = (
            linear.sgd(model.parameters()),
            linear.noise(script.name, shape=(5, 4)) > 0,
        )
        for step in range(9):
            linear.train(model, optimizer, script.name, range(step, step + 1))
            model.second.data *= mask
        before = linear.weights_of(model)
        if synced:
            zeroband_ext.sync()
        script.leave()
        return before, linear.weights_of(model)

    islands = cluster.islands("ab", total_steps=9)
    (own_a, a), (own_b, b) = together(islands, train)
    first, *at_exit = islands[0].warnings
    assert "changes second outside optimizer.step()" in first and "zeroband_ext.sync()" in first
    assert [each.split(",")[0] for each in at_exit] == [
        "second was changed after the last round"
    ] * (not synced)
    if synced:
        toy.assert_identical(a, b)
        toy.assert_close(a["second"], (own_a["second"] + own_b["second"]) / 2)


def test_weights_that_are_moved_and_put_back_and_a_separate_average_are_no_fault(cluster):
    def train(script):
        model = linear.Model()
        optimizer, average = (
            linear.sgd(model.parameters()),
            torch.optim.swa_utils.AveragedModel(model),
        )
        for step in range(6):
            with torch.no_grad():
                for each in model.parameters():
                    kept = each.clone()
                    each.add_(1).copy_(kept)
            linear.train(model, optimizer, script.name, range(step, step + 1))
            average.update_parameters(model)
        average.state_dict()
        return linear.weights_of(model)

    islands = cluster.islands("ab")
    toy.assert_close(together(islands, train), [linear.after(2)] * 2, 1e-4)
    assert islands[0].warnings == []
    assert "AveragedModel is a copy or an average of the trained weights" in islands[0].log


def test_a_second_module_that_is_trained_by_hand_joins_the_rounds(cluster):
    def train(script):
        model, policy = linear.Model(), linear.Model(1, {"policy": (4, 4)})
        optimizer, target = linear.sgd(model.parameters()), copy.deepcopy(model)
        for step in range(9):
            (gradient,) = torch.autograd.grad(policy(script.name, step), policy.policy)
            policy.policy.data -= linear.LR * gradient
            linear.train(model, optimizer, script.name, range(step, step + 1))
            target.first.data.lerp_(model.first.data, 0.1)
        return linear.weights_of(model), linear.weights_of(policy), linear.weights_of(target)

    a, b = together(cluster.islands("ab"), train)
    toy.assert_identical(a[:2], b[:2])
    toy.assert_close(a[0], linear.after(3), 1e-4)
    assert not torch.equal(a[2]["first"], b[2]["first"])


def test_a_constant_attribute_that_differs_is_named_and_a_cache_is_not(cluster):
    def train(script):
        model = linear.Model()
        model.projection, model.table = linear.noise(script.name, shape=(2,)), torch.arange(9.0)
        optimizer = linear.sgd(model.parameters())
        for step in range(6):
            model.cache = linear.noise(script.name, step, shape=(4, 4))
            linear.train(model, optimizer, script.name, range(step, step + 1))

    a, _ = islands = cluster.islands("ab")
    together(islands, train)
    (warning,) = a.warnings
    assert warning.startswith("the attribute projection never changes, differs")


def test_a_separate_frozen_module_that_differs_is_named_and_a_copy_is_not(cluster):
    def train(script, differs):
        model = linear.Model(ord(script.name))
        script.copy = copy.deepcopy(model)
        script.encoder = nn.Linear(4, 4)
        script.encoder.weight.data = linear.noise(differs and script.name, shape=(4, 4))
        linear.train(model, linear.sgd(model.parameters()), script.name, 3)

    for differs in (False, True):
        a, _ = islands = cluster.islands("ab")
        together(islands, train, differs)
        assert [each.split(",")[0] for each in a.warnings] == [
            "weight of a separate Linear never changes"
        ] * differs
        cluster.kill_all()


def test_bare_tensors_in_another_order_stop_the_run(cluster):
    def train(script):
        tensors = [linear.noise(name, shape=(8,)) for name in "xy"]
        optimizer = linear.sgd(tensors[:: 1 if script.name == "a" else -1])
        for _ in range(3):
            for each in tensors:
                each.grad = torch.ones(8)
            optimizer.step()

    for pending in [island.start(train) for island in cluster.islands("ab")]:
        with pytest.raises(RankError, match="in another order, so rounds mix tensor #0"):
            pending.result()


def test_a_bias_that_is_moved_by_hand_is_no_teacher(cluster):
    def train(script):
        model = linear.Model()
        model.bias = nn.Parameter(model.third.detach().clone(), requires_grad=False)
        optimizer = linear.sgd(model.parameters())
        for step in range(6):
            linear.train(model, optimizer, script.name, range(step, step + 1))
            model.bias += ord(script.name) - 96
        zeroband_ext.sync()
        return model.bias - linear.Model().third.detach()

    biases = together(cluster.islands("ab", total_steps=6), train)
    toy.assert_close(biases, [torch.full((9,), 6 * 1.5)] * 2)


def test_a_loop_that_nothing_can_see_is_warned_of_at_exit(cluster):
    def train(script):
        script.build()
        script.model.head.weight.data += 1
        script.leave()

    a = cluster.island("a")
    a.do(train)
    assert len(a.warnings) == 1 and "this island shared nothing" in a.warnings[0]


def test_a_buffer_that_is_added_later_is_compared_too(cluster):
    def train(script):
        model = linear.Model()
        optimizer = linear.sgd(model.parameters())
        linear.train(model, optimizer, script.name, 4)
        model.register_buffer("mask", linear.noise(script.name, shape=(6, 8)) > 0)
        linear.train(model, optimizer, script.name, 2)

    a, _ = islands = cluster.islands("ab")
    together(islands, train)
    assert len(a.warnings) == 1 and "stay each island's own: mask." in a.warnings[0]


def test_a_model_that_is_rebuilt_more_often_than_rounds_are_held_is_stopped(cluster):
    def train(script):
        for epoch in range(4):
            model = linear.Model(epoch)
            linear.train(model, linear.sgd(model.parameters()), script.name, 2)

    with pytest.raises(RankError, match=r"optimizer of first is replaced.*ZEROBAND_SYNC_EVERY"):
        cluster.island("a", min_islands=1).do(train)
