"""`zeroband export` from a checkpoint."""

import argparse
import contextlib
import io
import os
import shutil
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from tests.support import layouts, reference, toy
from tests.support.cluster import Cluster, together
from zeroband_ext._export.model_file import Destination, Spec
from zeroband_ext._export.tensors import bytes_of
from zeroband_ext.cli.main import main

KEPT = Path(__file__).parent / "checkpoints"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.safetensors"


def run(source, out):
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        return main(["export", str(source), "--out", str(out)]), said.getvalue()


def exported(source, out):
    status, said = run(source, out)
    assert status == 0 and "WARNING" not in said, said
    return load_file(out)


def refusal(source, out):
    status, said = run(source, out)
    assert status == 1 and not os.listdir(out.parent), said
    return said


@pytest.mark.parametrize(
    "case", sorted(KEPT.glob("[0-9]/*/")), ids=lambda p: "/".join(p.parts[-2:])
)
def test_every_format_and_mode_gives_both_islands_one_model(case, out):
    saved = torch.load(case / "torch/a")
    states = saved["optimizer"]["state"].values()
    expected = {
        name: state.get("zeroband_anchor", own)
        for (name, own), state in zip(saved["model"].items(), states, strict=True)
    }
    for source in ("torch/a", "torch/b", "dcp/a", "dcp/b"):
        toy.assert_identical(exported(case / source, out), expected)


def tied_and_frozen(model):
    model.second.down.weight = model.first.down.weight
    model.head.bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(3))
    return model


def in_groups(parameters):
    """As Trainer's are, so that their numbers are not in the model's order."""
    parameters = [each for each in parameters if each.requires_grad]
    return toy.adam([{"params": [p for p in parameters if p.ndim == n]} for n in (2, 1)])


def save_in_every_way(script, folder):
    model, optimizer = script.model, script.optimizer

    def named(**options):
        states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
        return dict(zip(("model", "optimizer"), states, strict=True))

    numbered = {"net": model.state_dict(), "opt": optimizer.state_dict()}
    flat, full = named(flatten_optimizer_state_dict=True), named(full_state_dict=True)
    dcp.save({"app": named()}, checkpoint_id=folder / "dcp")
    dcp.save({**flat["model"], "optimizer": flat["optimizer"]}, checkpoint_id=folder / "flattened")
    dcp.save(numbered, checkpoint_id=folder / "numbered")
    (folder / "ranks").mkdir(exist_ok=True)
    torch.save(named(), folder / f"ranks/rank{script.rank}.pt")
    if script.rank == 0:
        average = {name: each * 0.99 for name, each in full["model"].items()}
        arguments = argparse.Namespace(path=Path("x"))
        torch.save({"average": average, **full, "args": arguments}, folder / "full.pt")
        (folder / "files").mkdir()
        save_file(
            {k: v.clone() for k, v in full["model"].items()}, folder / "files/model.safetensors"
        )
        torch.save(full["optimizer"], folder / "files/optimizer.pt")
        torch.save({"cpu": torch.get_rng_state()}, folder / "files/rng_state.pth")
    dist.barrier()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By layout: a folder of checkpoints from between two rounds, and the last round's weights."""
    folder = tmp_path_factory.mktemp("checkpoints")
    with contextlib.closing(Cluster(folder)) as cluster:
        islands = [*cluster.islands(["plain"], min_islands=3)]
        islands += cluster.islands(["ddp"], 2, min_islands=3)
        islands += cluster.islands(["fsdp2"], 3, min_islands=3)

        def train(script):
            def sharded(model):
                return layouts.fully_shard(tied_and_frozen(model)), (script.rank, 3)

            layout = getattr(layouts, script.name)
            script.join(
                sharded if script.name == "fsdp2" else lambda m: layout(tied_and_frozen(m)),
                in_groups,
            )
            shared = script.train(12)
            assert not torch.equal(shared["head.weight"], script.train(1)["head.weight"])
            (folder / script.name).mkdir(exist_ok=True)
            save_in_every_way(script, folder / script.name)
            if script.name == "plain":
                state = {"model": script.model.state_dict(), "opt": script.optimizer.state_dict()}
                torch.save(state, folder / "numbered.pt")
            return shared

        shared = together(islands, train)
    toy.assert_identical(*shared)
    return folder, shared[0]


@pytest.mark.parametrize("way", ["dcp", "flattened", "numbered", "ranks", "full.pt", "files"])
@pytest.mark.parametrize("layout", ["plain", "ddp", "fsdp2"])
def test_between_rounds_it_is_the_shared_model(saved, out, layout, way):
    folder, shared = saved
    toy.assert_identical(weights := exported(folder / layout / way, out), shared)
    tied_and_frozen(toy.model()).load_state_dict(weights, strict=True)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("layout", "ranks"), [(layouts.fsdp1_mesh, 2), (layouts.fsdp_tp, 4), (layouts.hsdp, 4)]
)
def test_other_shardings(cluster, tmp_path, out, layout, ranks):
    def train(script):
        script.join(layout, toy.adam)
        script.train(7)
        model, optimizer = get_state_dict(script.model, script.optimizer)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "saved")

    cluster.islands("a", ranks)[0].do(train)
    reference.assert_diloco(exported(tmp_path / "saved", out), ["a"] * 2, inner=toy.adam)


def test_a_folder_that_islands_share(cluster, tmp_path, out):
    def train(script):
        script.join()
        script.train(7)
        model, optimizer = get_state_dict(script.model, script.optimizer)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "saved")

    together(cluster.islands("ab"), train)
    reference.assert_diloco(exported(tmp_path / "saved", out), ["ab"] * 2)


def test_weights_alone_are_exported_with_a_warning(saved, out):
    source = saved[0] / "plain/files/model.safetensors"
    status, said = run(source, out)
    assert status == 0 and "WARNING: the checkpoint has no outer state" in said
    toy.assert_identical(load_file(out), load_file(source))
    before = source.read_bytes()
    assert "is a part of the checkpoint" in run(source.parent, source)[1]
    assert source.read_bytes() == before


def test_what_is_missing_is_named(saved, tmp_path, out):
    folder, _ = saved
    assert "lacks the model's state dict" in refusal(folder / "plain/files/optimizer.pt", out)
    assert "only one rank's part of" in refusal(folder / "fsdp2/ranks/rank1.pt", out)
    (tmp_path / "run/step-1").mkdir(parents=True)
    assert "Name a folder in it, such as step-1" in refusal(tmp_path / "run", out)
    for name, cause in ((".metadata", "lacks its .metadata"), ("__1_0.distcp", "No such file")):
        copy = shutil.copytree(folder / "fsdp2/dcp", tmp_path / f"without{name}")
        for file in (*copy.glob(name), *copy.glob(".zeroband-claim")):
            file.unlink()
        assert cause in refusal(copy, out)
    for step in (1, 2):
        torch.save({"weight": torch.full([2], float(step))}, tmp_path / f"run/step{step}.pt")
    assert "several checkpoints" in refusal(tmp_path / "run", out)


CHANGES = {
    "does not match its checksum": lambda s: s["opt"]["state"][0]["zeroband_anchor"].mul_(1.001),
    "zeroband_header does not match": lambda s: s["opt"]["state"][1]["zeroband_header"][6].add_(1),
    "momentum of the optimizer's": lambda s: s["opt"]["state"][0].pop("zeroband_momentum"),
    "outer state of some of the trained": lambda s: s["opt"]["state"].pop(2),
    "lacks the weights of": lambda s: s["model"].pop("head.weight"),
    "or they are damaged": lambda s: s["model"]["head.weight"].mul_(2),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_checkpoint_that_was_saved_again_with_a_change(saved, tmp_path, out, cause):
    toy.assert_identical(exported(saved[0] / "numbered.pt", tmp_path / "whole"), saved[1])
    CHANGES[cause](state := torch.load(saved[0] / "numbered.pt"))
    torch.save(state, tmp_path / "changed.pt")
    assert cause in refusal(tmp_path / "changed.pt", out)


@settings(max_examples=60)
@given(st.sampled_from(["numbered.pt", "fsdp2/dcp"]), st.floats(0, 0.999), st.booleans())
def test_damage_is_named_or_changes_nothing(saved, tmp_path_factory, source, where, cut):
    folder = tmp_path_factory.mktemp("damaged")
    copy = (shutil.copy if source.endswith(".pt") else shutil.copytree)(
        saved[0] / source, folder / "c"
    )
    file = copy if copy.is_file() else copy / "__1_0.distcp"
    data = bytearray(file.read_bytes())
    data[int(where * len(data))] ^= 0x10
    file.write_bytes(data[: int(where * len(data))] if cut else data)
    status, said = run(copy, folder / "model")
    if status == 0:  # A zip file has padding.
        assert not cut
        toy.assert_identical(load_file(folder / "model"), saved[1])
    else:
        assert "is damaged" in said and os.listdir(folder) == ["c"]


def test_no_code_of_a_checkpoint_runs(tmp_path, out):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    others = Touching(), defaultdict(list, a=[1]), deque([2]), np.ones(3), {Path("x")}, os.getcwd
    for protocol in (2, 5):
        state = {"model": {"weight": torch.ones(2)}, "others": others}
        torch.save(state, tmp_path / "saved.pt", pickle_protocol=protocol)
        assert run(tmp_path / "saved.pt", out)[0] == 0 and not (tmp_path / "touched").exists()
        toy.assert_identical(load_file(out), state["model"])


class OwnTensor(torch.Tensor):
    pass


def test_tensors_of_an_unknown_class_are_not_left_out(tmp_path, out):
    torch.save({"a": torch.ones(2), "b": torch.ones(2).as_subclass(OwnTensor)}, tmp_path / "x.pt")
    assert "OwnTensor, which cannot be read" in refusal(tmp_path / "x.pt", out)


@given(st.lists(st.integers(1, 5), max_size=4), st.randoms())
def test_boxes_in_any_order_make_up_the_tensor(tmp_path_factory, shape, random):
    whole = torch.arange(torch.Size(shape).numel(), dtype=torch.int16).reshape(shape)
    boxes = [((), ())]
    for extent in shape:
        cut = random.randint(0, extent)
        halves = (0, cut), (cut, extent - cut)
        boxes = [((*at, a), (*size, n)) for at, size in boxes for a, n in halves]
    random.shuffle(boxes)
    path = tmp_path_factory.mktemp("boxes") / "file"
    specs = dict.fromkeys("ab", Spec("int16", 2, tuple(shape)))
    with Destination(path, lambda *_: None).writing(specs) as file:
        for at, size in boxes:
            part = whole[tuple(slice(a, a + n) for a, n in zip(at, size, strict=True))].contiguous()
            data = bytes_of(part)
            file.fill("ab", at, size, (data[i : i + 7] for i in range(0, len(data), 7)))
    toy.assert_identical(load_file(path), {"a": whole, "b": whole})
