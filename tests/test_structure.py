"""The model is its modules, whatever trains at the moment. What is not the model stays local."""

import copy
import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroband_ext
from tests.support import layouts, linear, reference, toy
from tests.support.cluster import RankError, together
from tests.support.script import Script


def assert_all(results, expected, tolerance=1e-4):
    toy.assert_identical(*results)
    toy.assert_close(results[0], expected, tolerance)


def trains(island, step, name):
    """Each island thaws and freezes other tensors, in the middle of periods."""
    return (
        name == {"a": "first", "b": "second"}[island]
        if step < 4
        else (name == "third") == (island == "a")
    )


def train_in_turns(script, remade, steps=range(9)):
    model = script.model = getattr(script, "model", None) or linear.Model()
    optimizer = linear.sgd(model.parameters())
    for step in steps:
        for name, each in model.named_parameters():
            each.requires_grad_(trains(script.name, step, name))
        if remade:
            optimizer = linear.sgd([each for each in model.parameters() if each.requires_grad])
        linear.train(model, optimizer, script.name, range(step, step + 1))
    return linear.weights_of(model), zeroband_ext.status().round


@pytest.mark.parametrize("remade", [False, True])
def test_islands_that_train_different_layers_share_the_union(cluster, remade):
    islands = cluster.islands("ab")
    together(islands, lambda script: setattr(script, "model", linear.Model()))
    results = together(islands, train_in_turns, remade)
    assert [rounds for _, rounds in results] == [3, 3]
    start = linear.weights_of(linear.Model())

    def counts(island, step, name):  # An island that takes the run's tensors drops one gradient.
        return trains(island, step, name)

    assert_all(
        [weights for weights, _ in results], linear.expected(start, linear.periods(3), counts)
    )


@pytest.mark.parametrize(
    "settings", [{"mode": "ddp"}, {"mode": "dpu"}, {"fragments": 1, "overlap": 2}]
)
def test_the_union_in_other_modes(cluster, settings):
    islands = cluster.islands("ab", total_steps=9, **settings)
    (a, _), (b, _) = together(islands, train_in_turns, False)
    toy.assert_identical(a, b)
    start = linear.weights_of(linear.Model())
    assert all((a[name] - start[name]).abs().mean() > 0.05 for name in start)
    if settings.get("mode") == "ddp":
        for name, weights in start.items():
            for island, step in ((i, s) for i in "ab" for s in range(9) if trains(i, s, name)):
                weights -= linear.LR / 2 * linear.gradient(island, step, name, weights.shape)
        toy.assert_close(a, start)


def test_a_joiner_learns_from_the_run_what_it_shares(cluster):
    def run(script):
        script.build()
        script.model.head.requires_grad_(False)
        script.rounds()
        script.model.head.requires_grad_(True)
        script.rounds()

    def join(script):
        script.build(layouts.fsdp2, seed=5)
        script.model.head.requires_grad_(False)
        script.sync()

    a, b = islands = cluster.islands("ab")
    together(islands, run)
    c = cluster.island("c", 2)
    c.start(join)
    last = together(islands, Script.until_joined_by, "c")[0] + 1
    toy.assert_identical(*together([a, b, c], Script.rounds_until, last))


def test_an_island_that_missed_a_revision_takes_the_runs_model(cluster):
    def begin(script):
        script.build()
        script.model.head.requires_grad_(False)
        script.rounds()

    a, b = islands = cluster.islands("ab", round_timeout=2)
    together(islands, begin)
    a.do(lambda script: script.model.head.requires_grad_(True) is None)
    a.do(Script.rounds, 2)
    b.start(Script.rounds)
    last = a.do(Script.until_joined_by, "b") + 1
    toy.assert_identical(*together(islands, Script.rounds_until, last))
    assert "fallen out of step" in b.log


def test_a_gan_that_freezes_each_half_in_turn(cluster):
    def train(script):
        model = linear.Model()
        halves = [model.first], [model.second, model.third]
        steppers = [linear.sgd(half) for half in halves]
        for step in range(6):
            for half, optimizer in zip(halves, steppers, strict=True):
                model.requires_grad_(False)
                for each in half:
                    each.requires_grad_(True)
                linear.train(model, optimizer, script.name, range(step, step + 1))
        return linear.weights_of(model)

    assert_all(together(cluster.islands("ab"), train), linear.after(2))


@pytest.mark.parametrize("how", ["grown", "shrunk", "replaced", "added", "second module"])
def test_tensors_that_change_between_stages(cluster, how):
    shape = {"grown": (8, 8), "shrunk": (2, 8)}.get(how, (6, 8))
    name = "fourth" if how in ("added", "second module") else "first"
    new = linear.noise("new", shape=shape)

    def train(script):
        model = linear.Model()
        linear.train(model, linear.sgd(model.parameters()), script.name, 3)
        if how in ("grown", "shrunk"):
            model.first.data = new.clone()
        elif how == "second module":
            head = linear.Model(sizes={name: shape})
            head.fourth.data.copy_(new)
            optimizer = linear.sgd([*model.parameters(), *head.parameters()])
            for step in range(3, 9):
                head(script.name, step).backward()
                linear.train(model, optimizer, script.name, range(step, step + 1))
            return linear.weights_of(model) | linear.weights_of(head)
        else:
            setattr(model, name, nn.Parameter(new.clone()))
        return linear.train(model, linear.sgd(model.parameters()), script.name, range(3, 9))

    expected = linear.after(3) | linear.expected({name: new}, linear.periods(2, first=3))
    assert_all(together(cluster.islands("ab"), train), expected)


def test_a_new_tensor_that_takes_the_name_of_one_that_goes_on_training(cluster):
    def train(script):
        model = linear.Model()
        for stage in range(3):
            if stage:
                model.older = model.first
                model.first = nn.Parameter(linear.noise(stage, shape=(6, 8)))
            optimizer = linear.sgd(model.parameters())
            for step in range(3 * stage, 3 * stage + 3):
                for name, each in model.named_parameters():
                    each.grad = linear.gradient(
                        script.name, step, "first" if name == "older" else name, each.shape
                    )
                optimizer.step()
        return linear.weights_of(model)

    expected = linear.after(3)
    expected["older"] = linear.expected(
        {"first": linear.noise(1, shape=(6, 8))}, linear.periods(2, first=3)
    )["first"]
    expected |= linear.expected(
        {"first": linear.noise(2, shape=(6, 8))}, linear.periods(1, first=6)
    )
    assert_all(together(cluster.islands("ab"), train), expected)


def test_a_resize_on_one_island_of_three_stops_only_that_one(cluster):
    def train(script):
        model = linear.Model()
        linear.train(model, linear.sgd(model.parameters()), script.name, 3)
        if script.name == "c":
            model.first.data = torch.zeros(2, 8)
        return linear.train(model, linear.sgd(model.parameters()), script.name, range(3, 6))

    a, b, c = (island.start(train) for island in cluster.islands("abc"))
    with pytest.raises(RankError, match=r"parameter first has shape \[2, 8\] here and \[6, 8\]"):
        c.result()
    rounds = [*linear.periods(1, "abc"), *linear.periods(1, first=3)]
    assert_all([a.result(), b.result()], linear.expected(linear.weights_of(linear.Model()), rounds))


def perturb(script, model, made):
    delta = torch.zeros(4, requires_grad=True)
    attack = torch.optim.SGD([delta], lr=1)
    for _ in range(4):
        delta.grad = torch.full((4,), float(ord(script.name)))
        attack.step()
    assert delta.tolist() == [-4 * ord(script.name)] * 4
    made.append(weakref.ref(delta))


def perturb_in_place(script, model, made, steps=3):
    if not hasattr(script, "delta"):
        script.delta = torch.zeros(4, requires_grad=True)
        script.attack = torch.optim.SGD([script.delta], lr=1)
    script.delta.data.zero_()
    for _ in range(steps):
        script.delta.grad = torch.full((4,), float(ord(script.name)))
        script.attack.step()
    script.check = lambda: script.delta.tolist() == [-steps * ord(script.name)] * 4


def perturb_in_one_step(script, model, made):
    perturb_in_place(script, model, made, steps=1)


def try_a_copy(script, model, made):
    trial = copy.deepcopy(model)
    linear.train(trial, linear.sgd(trial.parameters()), "trial", 4)
    made.append(weakref.ref(trial))


def probe_on_one_island(script, model, made):
    if script.name == "a":
        if not hasattr(script, "probe"):
            script.probe = linear.Model(1, {"probe": (3,)})
            script.stepper = linear.sgd(script.probe.parameters())
        linear.train(script.probe, script.stepper, "probe", 1)


def probe_on_one_rank(script, model, made):
    if script.rank == 0:
        probe_on_one_island(script, model, made)


def long_probe_on_one_island(script, model, made):
    if script.name == "b" and script.steps == 4:
        probe = linear.Model(1, {"probe": (3,)})
        linear.train(probe, linear.sgd(probe.parameters()), "probe", 4)


@pytest.mark.parametrize(
    ("guest", "ranks"),
    [
        (perturb, 2),
        (perturb_in_place, 1),
        (perturb_in_one_step, 1),
        (try_a_copy, 1),
        (probe_on_one_island, 1),
        (probe_on_one_rank, 2),
        (long_probe_on_one_island, 1),
    ],
)
@pytest.mark.parametrize("first", [True, False], ids=["before the step", "after it"])
def test_guests_stay_local_and_are_let_go(cluster, guest, ranks, first):
    def train(script):
        model, made = linear.Model(), []
        optimizer = linear.sgd(model.parameters())
        for script.steps in range(9):
            if first and (script.steps or guest is perturb):
                guest(script, model, made)
            linear.train(model, optimizer, script.name, range(script.steps, script.steps + 1))
            if not first and script.steps < 8:
                guest(script, model, made)
        gc.collect()
        assert not any(each() is not None for each in made)
        assert getattr(script, "check", lambda: True)()
        assert zeroband_ext.status().global_step == 9
        return linear.weights_of(model)

    assert_all(together(cluster.islands("ab", ranks), train), linear.after(3))


@pytest.mark.parametrize("first", "ab")
def test_a_probe_that_one_island_has_from_the_start_does_not_split_the_run(cluster, first):
    def train(script):
        model = linear.Model()
        optimizer = linear.sgd(model.parameters())
        probe_on_one_island(script, model, []) if script.name != "a" else None
        if script.name == "a":
            script.probe = linear.Model(1, {"probe": (3,)})
            script.stepper = linear.sgd(script.probe.parameters())
        for step in range(6):
            linear.train(model, optimizer, script.name, range(step, step + 1))
            probe_on_one_island(script, model, [])
        return linear.weights_of(model)

    early, late = sorted(cluster.islands("ab"), key=lambda island: island.name != first)
    pending = early.start(train)
    early.await_log("waiting for more islands")  # It has made its offer.
    assert_all([late.do(train), pending.result()], linear.after(2))


def test_a_lasting_bare_tensor_with_its_own_optimizer_is_shared(cluster):
    def train(script):
        model, scale = linear.Model(), torch.zeros(3, requires_grad=True)
        optimizer, other = linear.sgd(model.parameters()), linear.sgd([scale])
        for step in range(6):
            linear.train(model, optimizer, script.name, range(step, step + 1))
            scale.grad = linear.gradient(script.name, step, "scale", (3,))
            other.step()
        return linear.weights_of(model) | {"scale": scale.detach()}

    expected = linear.after(2) | linear.expected({"scale": torch.zeros(3)}, linear.periods(2))
    assert_all(together(cluster.islands("ab"), train), expected)


@pytest.mark.parametrize("kept", ["nothing", "the model", "the optimizer too"])
def test_models_in_turn_each_train_as_if_alone(cluster, kept):
    def train(script):
        results, keep, models = [], [], []
        for seed in range(3):
            time.sleep(0.2 * (script.name == "b"))
            model = linear.Model(seed)
            optimizer = linear.sgd(model.parameters())
            results.append(linear.train(model, optimizer, script.name, 6))
            keep += {"nothing": [], "the model": [model]}.get(kept, [model, optimizer])
            models.append(weakref.ref(model.first))
        gc.collect()
        assert kept != "nothing" or [each() for each in models[:2]] == [None, None]
        return results

    a, b = together(cluster.islands("ab"), train)
    toy.assert_identical(a, b)
    for seed, weights in enumerate(a):
        expected = linear.after(2, seed)
        if seed and kept == "the optimizer too":  # A period shows that it is no probe.
            model = linear.Model(seed)
            start = linear.train(model, linear.sgd(model.parameters()), "a", 3)
            expected = linear.expected(start, linear.periods(1, first=3))
        toy.assert_close(weights, expected, 1e-4)


def test_a_model_goes_on_with_its_momentum_after_a_probe_on_every_island(cluster):
    def train(script):
        model, probe = linear.Model(), linear.Model(1, {"probe": (3,)})
        optimizer = linear.sgd(model.parameters())
        linear.train(model, optimizer, script.name, 4)
        linear.train(probe, linear.sgd(probe.parameters()), script.name, 6)
        linear.train(model, optimizer, script.name, range(4, 9))
        return linear.weights_of(model)

    assert_all(together(cluster.islands("ab"), train), linear.after(3))


@pytest.mark.parametrize("when", ["before the first round", "after a search"])
def test_loaded_weights_are_a_start_and_not_progress(cluster, when):
    def train(script):
        model = linear.Model(seed=0 if when == "after a search" else 7)
        optimizer = linear.sgd(model.parameters())
        linear.train(
            model, optimizer, "warm-up " + script.name, 6 if when == "after a search" else 1
        )
        model.load_state_dict(linear.Model().state_dict())
        first = 0 if when == "after a search" else 1
        return linear.train(model, optimizer, script.name, range(first, 6))

    rounds = linear.periods(2)
    if when == "before the first round":
        rounds[0] = dict.fromkeys("ab", range(1, 3))
    expected = linear.expected(linear.weights_of(linear.Model()), rounds)
    assert_all(
        together(cluster.islands("ab", total_steps=6 + (when == "nothing")), train), expected
    )


@pytest.mark.parametrize("in_place", [True, False])
def test_weights_that_are_reordered_for_a_new_optimizer_get_no_momentum(cluster, in_place):
    def train(script):
        model = linear.Model()
        linear.train(model, linear.sgd(model.parameters()), script.name, 3)
        if in_place:
            model.first.data.copy_(model.first.data.flip(0))
        else:
            model.first.data = model.first.data.flip(0)
        return linear.train(model, linear.sgd(model.parameters()), script.name, range(3, 6))

    start = linear.after(1)
    start["first"] = start["first"].flip(0)
    assert_all(
        together(cluster.islands("ab"), train), linear.expected(start, linear.periods(1, first=3))
    )


def test_a_joiners_late_load_does_not_throw_the_run_back(cluster):
    def join(script):
        script.build(seed=5)
        script.sync()
        script.step(script.status().global_step)
        script.model.load_state_dict(toy.model(6).state_dict())
        for _ in range(2):
            script.step(script.status().global_step)
        return script.weights()

    a = cluster.island("a", min_islands=1)
    a.start(Script.build)
    a.do(Script.rounds)
    b = cluster.island("b")
    joined = b.start(join)
    rounds = a.do(Script.until_joined_by, "b") + 1
    toy.assert_identical(a.do(Script.rounds), joined.result())
    assert "overrules them" in b.log
    toy.assert_close(joined.result(), reference.diloco(["a"] * rounds), 1e-4)


class Wrapped(torch.Tensor):
    """Has no memory of its own, as torchao's weights have none. It may store its values scaled."""

    @staticmethod
    def __new__(cls, inner, dtype):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=dtype)

    def __init__(self, inner, dtype):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], self.dtype

    @staticmethod
    def __tensor_unflatten__(tensors, dtype, *_):
        return Wrapped(tensors["inner"], dtype)

    def dequantize(self):
        return self.inner.to(self.dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return Wrapped(args[0].inner, args[0].dtype)
        if function._schema.is_mutable and isinstance(args[0], Wrapped):
            function(args[0].inner, *args[1:], **kwargs or {})
            return args[0]
        plain = (each.dequantize() if isinstance(each, Wrapped) else each for each in args)
        return function(*plain, **kwargs or {})


@pytest.mark.parametrize("stored_as", [torch.float32, torch.float64])
def test_tensor_subclasses_train_and_may_be_frozen(cluster, stored_as):
    def train(script):
        model = linear.Model()
        for name, each in list(model.named_parameters()):
            wrapped = Wrapped(each.detach().to(stored_as), torch.float32)
            setattr(model, name, nn.Parameter(wrapped, requires_grad=name != "third"))
        optimizer = torch.optim.SGD(model.parameters(), linear.LR, foreach=False)
        linear.train(model, optimizer, script.name, 6)
        assert type(optimizer.state_dict()["state"][0]["zeroband_anchor"]) is torch.Tensor
        return {name: each.inner.float() for name, each in model.named_parameters()}

    expected = linear.after(2) | {"third": linear.Model().third.detach()}
    assert_all(together(cluster.islands("ab"), train), expected)


def test_freed_memory_is_named_and_never_read(cluster):
    def train(script):
        model = linear.Model()
        optimizer = linear.sgd(model.parameters())
        linear.train(model, optimizer, script.name, 2)
        model.second.untyped_storage().resize_(0)
        zeroband_ext.sync()

    with pytest.raises(RankError, match="the memory of second has been freed"):
        cluster.island("a", min_islands=1).do(train)


def test_a_model_that_gc_freeze_hides_keeps_its_names_and_replicas(cluster):
    def train(script):
        script.build(layouts.ddp if dist.get_world_size() > 1 else layouts.plain)
        gc.freeze()
        return script.train(3)

    islands = cluster.island("a"), cluster.island("b", 2)
    assert_all(together(islands, train), reference.diloco(["ab"]))
    assert not any(island.warnings for island in islands)
