"""Wherever an optimizer keeps the true weights, rounds read and move them."""

import pytest
import torch

from tests.support import linear, toy
from tests.support.cluster import together


class MasterInState(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": linear.LR})

    def master_of(self, parameter):
        return self.state[parameter].setdefault("exact", parameter.detach().float())

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.copy_(self.master_of(each).sub_(each.exact_gradient, alpha=linear.LR))


class MasterInList(MasterInState):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.masters = [each.detach().float() for each in self.param_groups[0]["params"]]

    def master_of(self, parameter):
        return self.masters[
            [id(each) for each in self.param_groups[0]["params"]].index(id(parameter))
        ]


class MasterOnParameter(MasterInState):
    def master_of(self, parameter):
        return vars(parameter).setdefault("exact", parameter.detach().float())


class Outside:
    """The optimizer has float32 copies: one for each parameter, or one flat one for each group."""

    def __init__(self, parameters, groups=None):
        parameters = list(parameters)
        self.groups = [parameters[:2], parameters[2:]] if groups else [[p] for p in parameters]
        self.masters = [torch.cat([p.detach().float().flatten() for p in g]) for g in self.groups]
        if not groups:
            self.masters = [m.view(p.shape) for m, p in zip(self.masters, parameters, strict=True)]
        self.inner = linear.sgd([{"params": [each]} for each in self.masters])

    @torch.no_grad()
    def step(self):
        """As DeepSpeed does, it shows the optimizer one group at a time."""
        all_groups = self.inner.param_groups
        for shown, group, master in zip(all_groups, self.groups, self.masters, strict=True):
            master.grad = torch.cat([p.exact_gradient.flatten() for p in group]).view(master.shape)
            self.inner.param_groups = [shown]
            self.inner.step()
            master.grad = None
            for each, part in zip(
                group, master.flatten().split([p.numel() for p in group]), strict=True
            ):
                each.copy_(part.view(each.shape))
        self.inner.param_groups = all_groups


def flat(parameters):
    return Outside(parameters, groups=True)


def train(script, make, steps=9):
    model = linear.Model(seed=ord(script.name) - ord("a")).bfloat16()
    optimizer = make(model.parameters())
    for step in range(steps):
        for name, each in model.named_parameters():
            each.exact_gradient = linear.gradient(script.name, step, name, each.shape)
            each.grad = each.exact_gradient.bfloat16()
        optimizer.step()
    return linear.weights_of(model), script.status().global_step


@pytest.mark.parametrize("make", [MasterInState, MasterInList, MasterOnParameter, Outside, flat])
def test_masters_hold_the_truth_and_the_model_follows(cluster, make):
    """Island b starts from other weights. Any rounding to bfloat16 on the way would show."""
    islands = cluster.islands("ab")
    start = linear.weights_of(linear.Model().bfloat16())
    exact = linear.expected(start, linear.periods(3), lambda island, step, _: step or island == "a")
    for weights, steps in together(islands, train, make):
        assert steps == 9
        for name, values in weights.items():
            assert (values != exact[name].bfloat16()).float().mean() < 0.05
    assert not any(island.warnings for island in islands)
    assert "sharing 77 of the model's 77 values" in islands[0].log


def test_masters_and_plain_weights_train_together(cluster):
    def plain(script):
        model = linear.Model().bfloat16().float()
        return linear.train(model, linear.sgd(model.parameters()), "b", 9)

    a, b = cluster.islands("ab")
    mastered, exact = a.start(train, flat), b.do(plain)
    toy.assert_identical(mastered.result()[0], {k: v.bfloat16().float() for k, v in exact.items()})


def test_parameters_that_are_views_of_one_flat_tensor(cluster):
    def views(script):
        model = linear.Model()
        parameters = list(model.parameters())[::-1]
        whole = torch.cat([each.detach().flatten() for each in parameters] + [torch.zeros(3)])
        for each, part in zip(parameters, whole.split([9, 20, 48, 3]), strict=False):
            each.data = part.view(each.shape)
        optimizer = linear.sgd([whole])
        for step in range(6):
            model(script.name, step).backward()
            whole.grad = torch.cat([each.grad.flatten() for each in parameters] + [torch.zeros(3)])
            optimizer.step()
            model.zero_grad()
        return linear.weights_of(model)

    islands = cluster.islands("ab")
    toy.assert_close(together(islands, views), [linear.after(2)] * 2, 1e-4)
    assert not any(island.warnings for island in islands)


class Lookahead:
    """No optimizer itself. Every second step it pulls the weights halfway back to its own."""

    def __init__(self, parameters):
        self.fast = list(parameters)
        self.inner, self.count = linear.sgd(self.fast), 0
        self.slow = [each.detach().clone() for each in self.fast]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for fast, slow in zip(self.fast, self.slow, strict=True) if self.count % 2 == 0 else ():
            fast.copy_(slow.lerp_(fast, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()


def test_slow_weights_move_with_a_round_and_end_equal(cluster):
    def lookahead(script):
        model = linear.Model()
        optimizer = Lookahead(model.parameters())
        linear.train(model, optimizer, script.name, 3)
        behind = optimizer.slow[0] - model.first.detach()
        return behind, linear.train(model, optimizer, script.name, range(3, 6)), optimizer.slow

    islands = cluster.islands("ab", total_steps=6)
    (behind, *a), (_, *b) = together(islands, lookahead)
    together(islands, lambda script: script.leave())
    assert not any(island.warnings for island in islands)
    toy.assert_close(behind, linear.LR * linear.gradient("a", 2, "first", behind.shape))
    toy.assert_identical(a, b)


def test_a_moment_that_equals_the_weights_is_no_copy(cluster):
    class Momentum(torch.optim.SGD):
        def step(self, closure=None):
            return super().step()

    def decay(script):
        model = linear.Model()
        optimizer = Momentum(model.parameters(), lr=0.01, momentum=0.01, weight_decay=1)
        for step in range(3):
            (model(script.name, step) / 100).backward()
            before = [each.detach().clone() for each in model.parameters()]
            optimizer.step()
        return (
            optimizer.state[model.first]["momentum_buffer"] - before[0] * 1.0101 - model.first.grad
        )

    for rest in together(cluster.islands("ab"), decay):
        assert rest.abs().max() < 2e-3


def test_masters_that_a_resume_rebuilds_from_the_model_keep_their_outer_state(cluster):
    def leg(script, saved):
        model = linear.Model().bfloat16()
        if saved:
            model.load_state_dict(saved[script.name][0])
        optimizer = Outside(model.parameters())
        if saved:
            optimizer.inner.load_state_dict(saved[script.name][1])
        for step in range(4):
            for name, each in model.named_parameters():
                each.exact_gradient = linear.gradient(script.name, step, name, each.shape)
            optimizer.step()
        return model.state_dict(), optimizer.inner.state_dict()

    saved = dict(zip("ab", together(cluster.islands("ab"), leg, None), strict=True))
    cluster.kill_all()
    islands = cluster.islands("ab")
    together(islands, leg, saved)
    assert all("resumed at round 1, step 4" in each.log and not each.warnings for each in islands)


def test_masters_that_are_made_anew_for_a_second_stage_are_shared(cluster):
    def stages(script):
        model = linear.Model().bfloat16()
        for first in (0, 3):
            optimizer = Outside(model.parameters())
            for step in range(first, first + 3):
                for name, each in model.named_parameters():
                    each.exact_gradient = linear.gradient(script.name, step, name, each.shape)
                optimizer.step()
        return linear.weights_of(model)

    islands = cluster.islands("ab")
    a, b = together(islands, stages)
    toy.assert_identical(a, b)
    toy.assert_close(a, linear.expected(linear.after(1), linear.periods(1, first=3)), 0.05)
    assert not any(island.warnings for island in islands)


class ScheduleFree(torch.optim.Optimizer):
    """The weights follow a copy, ever more slowly. `eval` makes them the copy's running mean."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for each in self.param_groups[0]["params"]:
            z = self.state[each].setdefault("z", each.detach().clone())
            each.lerp_(z, 1 / self.count).sub_(each.grad, alpha=0.1 * (0.1 + 0.9 / self.count))
            z.sub_(each.grad, alpha=0.1)

    def train(self):
        raise NotImplementedError

    @torch.no_grad()
    def eval(self):
        for each in self.param_groups[0]["params"]:
            each.lerp_(self.state[each]["z"], 1 - 1 / 0.9)


def test_a_schedule_free_optimizer_converges_to_one_model_for_evaluation(cluster):
    def fit(script):
        """Each island sees half of the target."""
        model, target = linear.Model(sizes={"weight": (2, 8)}), linear.noise("target", shape=(2, 8))
        optimizer, row = ScheduleFree(model.parameters()), "ab".index(script.name)
        for _ in range(300):
            (model.weight - target)[row].square().sum().div(4).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
        return model.weight.detach() - target

    a, b = together(cluster.islands("ab", sync_every=10, total_steps=300), fit)
    toy.assert_identical(a, b)
    assert a.abs().max() < 0.02


def test_a_schedule_free_copy_is_found_however_far_it_has_run_ahead(cluster):
    def travel(script):
        model = linear.Model(sizes={"weight": (2, 8)})
        optimizer = ScheduleFree(model.parameters())
        for _ in range(60):
            (model.weight * linear.noise(script.name, shape=(2, 8))).sum().mul(100).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
        return model.weight.detach()

    toy.assert_identical(*together(cluster.islands("ab", sync_every=30, total_steps=60), travel))
