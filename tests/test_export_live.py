"""`zeroband export` from a live run."""

import os
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

import zeroband_ext
from tests.support import layouts, reference, sites, toy
from tests.support.cluster import eventually, finish, read_until, together
from tests.support.commands import events, fails, succeeds, survey, train_until_stopped, training
from tests.support.script import Script


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.safetensors"


def exported(cluster, out, *words):
    output = succeeds(cluster, "export", *words, "--out", out)
    assert os.listdir(out.parent) == [out.name]
    return load_file(out), output


def test_between_rounds_it_is_the_anchor_and_needs_no_step(cluster, out):
    islands = cluster.islands("ab", token="secret")
    cluster.settings["token"] = "secret"
    together(islands, Script.join)
    own = together(islands, Script.train, 8)
    weights, output = exported(cluster, out, cluster.address)
    reference.assert_diloco(weights, ["ab"] * 2)
    assert not torch.equal(weights["head.bias"], own[0]["head.bias"])
    assert "exporting: 100%" in output and "14 tensors" in output and "round 2, step 6" in output
    assert "is exporting the model from" in events(cluster, "exporting")[0]["text"]
    umask = os.umask(0)
    os.umask(umask)
    assert out.stat().st_mode & 0o777 == 0o666 & ~umask
    reference.assert_diloco(together(islands, Script.train, 1)[0], ["ab"] * 3)
    assert not any(island.warnings for island in islands)


class Odd(toy.Model):
    """Tied, frozen, scalar and empty parameters, a layer in two places, and odd buffers."""

    def __init__(self, scalar):
        torch.manual_seed(0)
        super().__init__()
        self.tied = nn.Linear(toy.WIDTH, 1)
        self.tied.weight = self.head.weight
        self.again = self.head
        self.first.up.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.5) if scalar else torch.tensor([1.5]))
        self.register_buffer("table", torch.arange(6).reshape(2, 3).t())
        self.register_buffer("count", torch.tensor(7))
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("cache", torch.ones(3), persistent=False)

    def forward(self, x):
        x = self.second(self.first(x))
        return self.scale * (self.head(x) + self.tied(x))


def checkpointed(model):
    model.second = checkpoint_wrapper(model.second)
    return layouts.compiled(model)


def fsdp1_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
    plan = {"up": layouts.ColwiseParallel(), "down": layouts.RowwiseParallel()}
    layouts.parallelize_module(model.second, mesh["tp"], plan)
    wrapped, _ = layouts.fsdp1(model, device_mesh=mesh["shard"], use_orig_params=True)
    return wrapped, (torch.distributed.get_rank() // 2, 2)


LAYOUTS = {
    "fsdp1_tp": pytest.param(fsdp1_tp, 4, torch.float32, marks=pytest.mark.heavy),
    "ddp": (layouts.ddp, 2, torch.bfloat16),
    "fsdp2": (layouts.fsdp2, 3, torch.float32),
    "compiled": pytest.param(checkpointed, 1, torch.float32, marks=pytest.mark.launching),
    "fsdp1": (layouts.fsdp1, 2, torch.float32),
    "fsdp1_original": (layouts.fsdp1_original, 3, torch.float32),
    "fsdp2_mixed": pytest.param(layouts.fsdp2_mixed, 2, torch.float32, marks=pytest.mark.heavy),
    "fsdp_tp": pytest.param(layouts.fsdp_tp, 4, torch.float32, marks=pytest.mark.heavy),
    "hsdp": pytest.param(layouts.hsdp, 4, torch.float16, marks=pytest.mark.heavy),
}


@pytest.mark.parametrize(("layout", "ranks", "dtype"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_file_is_the_whole_state_dict_under_any_layout(cluster, out, layout, ranks, dtype):
    def model():
        made = Odd(scalar=layout in (layouts.ddp, checkpointed)).to(dtype)
        if layout is layouts.fsdp1:  # A flat parameter is frozen as a whole.
            made.first.requires_grad_(False)
        return made

    def train(script):
        script.dtype = dtype
        script.model, script.share = layout(model())
        script.optimizer = toy.sgd(script.model.parameters())
        zeroband_ext.sync()
        shared = script.train(3)
        script.train(2)
        script.model(script.batch()[0])  # FSDP now holds gathered weights.
        return shared

    expected = cluster.islands("a", ranks)[0].do(train)
    weights, output = exported(cluster, out)
    toy.assert_identical(weights, expected)
    assert not torch.equal(weights["tied.weight"], model().tied.weight) and "WARNING" not in output
    model().load_state_dict(weights, strict=True)


def test_a_models_own_state_dict_is_followed(cluster, out):
    class Renaming(toy.Model):
        def __init__(self):
            super().__init__()
            self.register_state_dict_post_hook(Renaming.rename)

        def rename(self, state, prefix, _):
            state["output"] = state.pop("head.weight").detach()

        def get_extra_state(self):
            return {"version": 2}

    def train(script):
        script.build()
        script.model = Renaming()
        script.optimizer = toy.sgd(script.model.parameters())
        for _ in range(3):
            script.step()
        shared = {k: v.clone() for k, v in script.model.state_dict().items() if k != "_extra_state"}
        script.step()
        return shared

    expected = cluster.islands("a")[0].do(train)
    weights, output = exported(cluster, out)
    toy.assert_identical(weights, expected)
    assert "WARNING: _extra_state is no tensor" in output


def test_tensors_that_only_the_script_can_put_together_keep_their_ranks(cluster, out):
    def train(script):
        script.build(seed=script.rank)
        script.train(3)

    [island] = cluster.islands("a", 2)
    island.do(train)
    assert "only the script knows" in fails(cluster, "export", "--out", out)
    assert not os.listdir(out.parent)
    island.start(train_until_stopped)
    assert "The file has them as NAME@rankN" in succeeds(cluster, "stop", "--out", out)
    ranks = island.start(lambda script: script.model.state_dict()).of_each_rank()
    expected = {f"{k}@rank{rank}": v for rank, own in enumerate(ranks) for k, v in own.items()}
    toy.assert_identical(load_file(out), expected)


MOVING = {
    "diloco": {"sync_every": 1},
    "overlap": {"sync_every": 2, "overlap": 1},
    "ddp": {"mode": "ddp", "sync_every": None},
    "dpu": {"mode": "dpu", "sync_every": None},
}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", MOVING)
def test_all_ranks_give_one_state_while_it_moves(cluster, out, kind):
    def build(script):
        """Every value has the same gradient, so a mixture of two states would show."""
        script.model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
        for each in script.model.parameters():
            nn.init.zeros_(each)
        layouts.fully_shard(script.model)
        script.optimizer = torch.optim.SGD(script.model.parameters(), lr=0.01)

        def backward(key):
            for each in script.model.parameters():
                each.grad = torch.ones_like(each)

        script.backward = backward

    cluster.settings |= MOVING[kind]
    islands = cluster.islands("ab", 2)
    together(islands, build)
    seen = []
    with training(cluster, islands, pause=0):
        eventually(lambda: survey(cluster)["round"] > 1, "rounds")
        for _ in range(4):
            weights, output = exported(cluster, out)
            assert "again" not in output
            [value] = torch.cat([each.flatten() for each in weights.values()]).unique().tolist()
            seen.append(value)
    assert seen == sorted(set(seen), reverse=True)


def test_what_goes_wrong_is_named_and_leaves_no_file(cluster, out):
    cluster.settings["token"] = "secret"
    islands = cluster.islands("ab")
    assert "has not begun to train" in fails(cluster, "export", "--out", out)
    together(islands, Script.join)
    assert "another token" in fails(cluster, "export", "--out", out, token="another")
    assert "there is no folder" in fails(cluster, "export", "--out", out.parent / "none/model")
    assert "is a folder" in fails(cluster, "export", "--out", out.parent)
    assert "is not a regular file" in fails(cluster, "export", "--out", "/dev/null")
    assert "no file or folder" in fails(cluster, "export", "checkpoints/step-1", "--out", out)
    out.write_text("the last export")
    assert "File too large" in fails(cluster, "export", "--out", out, largest_file=100)
    assert os.listdir(out.parent) == [out.name] and out.read_text() == "the last export"


def test_a_full_disk(cluster, out):
    mount = f"mount -t tmpfs -o size=64k none {out.parent}"
    if subprocess.run(["unshare", "-rm", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    cluster.islands("a")[0].do(Script.join, ballast=100_000)
    script = f'{mount} && "$@"; status=$?; echo "left: [$(ls -A {out.parent})]"; exit $status'
    within = ["unshare", "-rm", "sh", "-c", script, "sh"]
    output = fails(cluster, "export", "--out", out, within=within)
    assert f"cannot write {out}" in output and "No space left on device" in output
    assert "left: []" in output


def slow_export(cluster, out, names):
    """Its islands pause after each block, as they do while their scripts wait for a round."""

    def begin(script):
        script.join(ballast=3_000_000)
        script.rounds()
        zeroband_ext._session.process_state.current.session.waits_for_link = True

    islands = cluster.islands(names)
    together(islands, begin)
    export = cluster.command("export", "--out", out)
    read_until(export, r"exporting: [1-9]")
    return islands, export


@pytest.mark.waiting
@pytest.mark.parametrize("ending", ["killed", "leaves", "interrupted"])
def test_an_export_that_is_cut_short_leaves_no_file(cluster, out, ending):
    [island], export = slow_export(cluster, out, "a")
    if ending == "interrupted":
        export.send_signal(signal.SIGTERM)
    else:
        island.kill() if ending == "killed" else island.do(Script.leave)
    status, output = finish(export)
    assert status == (143 if ending == "interrupted" else 1) and not os.listdir(out.parent)
    assert ending == "interrupted" or "the run has ended in the middle of the export" in output


@pytest.mark.waiting
def test_another_island_takes_over_from_one_that_dies(cluster, out):
    islands, export = slow_export(cluster, out, "ab")
    name = events(cluster, "exporting")[0]["text"][-1]
    islands.pop("ab".index(name)).kill()
    status, output = finish(export)
    assert status == 0 and f"Beginning again, from {islands[0].name}" in output, output
    toy.assert_identical(load_file(out), islands[0].do(Script.weights))


@pytest.mark.waiting
def test_islands_that_only_dial_out_are_reached_through_a_relay(cluster, network, out):
    site = sites.Sites(cluster, network)
    site.coordinator()
    islands = [site(name, number, 2, advertise="none") for name, number in (("a", 2), ("b", 3))]
    sites.train(islands, layouts.fsdp2)
    site.process("user", 4).do(sites.run_command, "export", "--out", str(out))
    toy.assert_identical(load_file(out), islands[0].do(Script.weights))


def test_a_parameter_comes_from_the_rank_that_steps_it(cluster, out):
    def begin(script):
        def own_half(parameters):
            return toy.sgd(list(parameters)[script.rank :: 2])

        def step(key=None):
            script.model.zero_grad()
            Script.step(script, key)
            for number, each in enumerate(script.model.parameters()):
                torch.distributed.broadcast(each.data, number % 2)

        script.build(layouts.ddp, own_half)
        script.step = step
        script.sync()
        script.train(5)

    [island] = cluster.islands("a", 2)
    island.do(begin)
    reference.assert_diloco(exported(cluster, out)[0], ["a"])
    stop = cluster.command("stop", "--out", out)
    island.await_log("is stopping the run")
    island.start(train_until_stopped)
    assert finish(stop)[0] == 0
    reference.assert_diloco(load_file(out), ["a"] * 2)


def test_a_frozen_weight_that_has_been_rewritten_gets_a_warning(cluster, out):
    def merge(script):
        script.build()
        script.model.head.requires_grad_(False)
        script.train(4)
        script.model.head.weight.data += 1

    [island] = cluster.islands("a")
    island.do(merge)
    assert "WARNING: the script has rewritten head.weight" in exported(cluster, out)[1]
    shared = island.do(Script.train, 2)
    weights, output = exported(cluster, out)
    assert "WARNING" not in output
    toy.assert_identical(weights, shared)


@pytest.mark.waiting
def test_an_island_that_is_catching_up_gives_no_old_model(cluster, out):
    cluster.settings |= {"codec": None, "sync_every": None, "heartbeat_timeout": 2}
    a, b = islands = cluster.islands("ab")
    together(islands, Script.join)
    together(islands, Script.train, 30)
    b.do(Script.train, 30)  # The round goes on without a.
    shared, _ = exported(cluster, out)
    a.start(Script.train, 30)  # It fetches the state, and then waits for b's next round.
    eventually(lambda: survey(cluster)["islands"][0]["waiting_for"], "a to have the state")
    weights, output = exported(cluster, out)
    assert "round 2" in output and "from b" in output
    toy.assert_identical(weights, shared)
