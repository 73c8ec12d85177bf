"""A torch whose private names differ: they are really renamed or changed, in a rank's process."""

import gc
import importlib
import subprocess
import sys
from types import CodeType, FunctionType

import pytest
import torch
import torch.distributed as dist

from tests.support import checkpointing, layouts, reference, toy
from tests.support.cluster import RankError, together
from tests.support.script import Script
from zeroband_ext._torch import compat
from zeroband_ext._torch.names import Name

CONVERSIONS = f"{compat.DCP}.state_dict"


@pytest.fixture(autouse=True)
def _check_torch_afresh(cluster, monkeypatch):
    """Other tests share the fork server's check of torch, which these tests change."""
    launch = cluster.launch

    def launch_unchecked(*args, **kwargs):
        island = launch(*args, **kwargs)
        island.start(lambda _: compat.problems.cache_clear())
        return island

    monkeypatch.setattr(cluster, "launch", launch_unchecked)


def rename(module, old, keep=False):
    """As a new release would, in all code under `module`. `keep` leaves the old name, unused."""

    def renamed(code):
        return code.replace(
            co_names=tuple(f"{old}_v2" if name == old else name for name in code.co_names),
            co_consts=tuple(renamed(c) if isinstance(c, CodeType) else c for c in code.co_consts),
        )

    importlib.import_module(module)
    gc.unfreeze()
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__globals__.get("__name__", "").startswith(module):
            each.__code__ = renamed(each.__code__)
    for name, each in list(sys.modules.items()):
        if name.startswith(module) and old in vars(each):
            vars(each)[f"{old}_v2"] = vars(each)[old] if keep else vars(each).pop(old)


def test_this_torch_fits_the_whole_table(cluster):
    found = cluster.launch("a").do(lambda _: [*map(compat.problems, compat.FEATURES)])
    assert found == [()] * len(compat.FEATURES)


def test_another_librarys_wrappers_are_no_change_of_torch(cluster):
    def check(script):
        from torch.distributed.checkpoint import state_dict

        original, parallel = state_dict.set_optimizer_state_dict, torch.nn.parallel
        state_dict.set_optimizer_state_dict = lambda *args, **kwargs: original(*args, **kwargs)
        parallel.DistributedDataParallel = type("Own", (parallel.DistributedDataParallel,), {})
        return compat.problems("flattened_state"), compat.problems("ddp")

    assert cluster.launch("a").do(check) == ((), ())


def example(first, second, third=3, *, fourth=4):
    """A function for the next test to find."""


@pytest.mark.parametrize(
    ("takes", "fits"),
    [
        ("first, second", True),
        ("first, ...", True),
        ("first, second, *, fourth", True),
        ("*, third, ...", True),
        ("first", False),
        ("second, first", False),
        ("first, other, ...", False),
        ("first, second, third, fourth", False),
        ("*, fifth, ...", False),
    ],
)
def test_signatures(takes, fits):
    assert (Name(f"{__name__}:example", takes).problem() is None) == fits


def resume_flattened(script, folder):
    method = checkpointing.Distributed(flatten_optimizer_state_dict=True)
    method.set(script, method.get(script))


def resume_a_plain_checkpoint(script, folder):
    method = checkpointing.Distributed()
    state = method.get(script)
    for entry in state["optimizer"]["state"].values():
        for key in [key for key in entry if key.startswith("zeroband")]:
            del entry[key]
    dist.checkpoint.save(state, checkpoint_id=folder / script.name)
    method.load(script, folder / script.name)


def convert_fsdp1_state(script, folder):
    script.build(layouts.fsdp1, toy.adam)
    script.model.optim_state_dict(script.model, script.optimizer)


def make_the_global_group(script, folder):
    import zeroband_ext

    zeroband_ext.global_group()


def train_with(layout):
    def train(script, folder):
        script.build(layout)
        script.step()

    return train


CHANGES = {
    "flattened_state": (CONVERSIONS, "_unflatten_optim_state_dict", resume_flattened),
    "plain_checkpoints": (compat.DCP, "create_default_local_load_plan", resume_a_plain_checkpoint),
    "fsdp1_state": (compat.FSDP1, "_flatten_optim_state_dict", convert_fsdp1_state),
    "global_group": (compat.C10D, "_get_default_store", make_the_global_group),
    "ddp": ("torch.nn.parallel", "_module_parameters", train_with(layouts.ddp)),
    "fsdp1": ("torch.distributed.fsdp", "_local_shard", train_with(layouts.fsdp1)),
}


@pytest.mark.parametrize(
    ("feature", "keep"),
    [*((feature, False) for feature in CHANGES), ("flattened_state", True), ("fsdp1_state", True)],
)
def test_a_renamed_name_breaks_only_its_feature_and_says_so(cluster, feature, keep):
    module, name, use = CHANGES[feature]

    def train(script):
        if script.name == "a":
            rename(module, name, keep)
        script.init()
        script.build(inner=toy.adam)
        return script.train(3)

    islands = [cluster.launch(each) for each in "ab"]
    for weights in together(islands, train):
        toy.assert_close(weights, reference.diloco(["ab"], toy.adam))
    cause = "is no longer called" if keep else ""
    purpose = compat.FEATURES[feature].purpose
    with pytest.raises(RankError) as raised:
        islands[0].do(use, cluster.folder)
    message = str(raised.value).rpartition("RuntimeError: ")[2]
    assert message.startswith(f"zeroband cannot {purpose}") and name in message and cause in message


def test_a_feature_is_patched_whole_or_not_at_all_and_other_jobs_keep_it(cluster):
    def run(script):
        rename(compat.FSDP1, "_flatten_optim_state_dict")
        fsdp = sys.modules[compat.FSDP1]
        before = fsdp._optim_state_dict
        script.init()
        assert fsdp._optim_state_dict is before
        script.leave()
        script.init("gloo")
        script.build(layouts.fsdp1, toy.adam)
        script.step()
        return script.model.optim_state_dict(script.model, script.optimizer)["state"]

    state = cluster.launch("a", min_islands=1).do(run)
    assert state and all("exp_avg" in entry for entry in state.values())


def test_a_torch_without_fsdp1_trains_and_saves(cluster):
    def run(script):
        sys.modules[compat.FSDP1] = sys.modules["torch.distributed.fsdp._flat_param"] = None
        script.init()
        script.build(layouts.ddp)
        return script.train(3), script.optimizer.state_dict()["state"][0]

    for weights, entry in together([cluster.launch(each) for each in "ab"], run):
        toy.assert_close(weights, reference.diloco(["ab"]))
        assert torch.is_tensor(entry["zeroband_anchor"])


def test_a_torch_without_dtensors_internals_refuses_only_dtensors(cluster):
    def init(script):
        del dist.tensor.DTensor.__create_chunk_list__
        script.init()
        script.build()

    island = cluster.launch("a", min_islands=1)
    island.do(init)
    with pytest.raises(RankError, match=r"cannot train DTensor.*__create_chunk_list__ is missing"):
        island.do(Script.build, layouts.fsdp2)


# These names are patched when torch is imported, so each change is made before that, in a fork.
AT_IMPORT = """
import os, sys
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

def rename_an_argument():
    code = c10d._new_process_group_helper.__code__
    names = tuple("kind" if name == "backend" else name for name in code.co_varnames)
    c10d._new_process_group_helper.__code__ = code.replace(co_varnames=names)

def stop_calling():
    c10d._update = c10d._update_default_pg
    code = c10d.destroy_process_group.__code__
    names = tuple("_update" if name == "_update_default_pg" else name for name in code.co_names)
    c10d.destroy_process_group.__code__ = code.replace(co_names=names)

def remove_the_store():
    os.environ.update(ZEROBAND_ISLAND_SIZE="1", RANK="1", WORLD_SIZE="2", LOCAL_RANK="1")
    del sys.modules["torch.distributed.rendezvous"]._create_c10d_store

def attempt(backend, **settings):
    os.environ.update(settings)
    try:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        dist.group.WORLD._has_hooks()  # As DDP asks. It needs the group's default backend.
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        print("works", flush=True)
    except RuntimeError as error:
        print(error, flush=True)

for change in (rename_an_argument, stop_calling, remove_the_store):
    if os.fork() == 0:
        change()
        import zeroband_ext
        assert os.environ.get("RANK", "1") == "1"
        attempt("gloo")
        attempt("cpu:gloo")
        attempt("zeroband")
        attempt("gloo", ZEROBAND_REPLACE="1")
        os._exit(0)
    os.wait()
"""


@pytest.mark.launching
def test_a_change_to_what_is_patched_at_import_spares_other_backends():
    done = subprocess.run([sys.executable, "-c", AT_IMPORT], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert len(lines) == 12 and "zeroband" not in done.stderr, done.stderr
    causes = ("helper no longer takes", "_pg is no longer called", "_c10d_store is missing")
    for index, cause in enumerate(causes):
        plain, mapped, named, replaced = lines[4 * index : 4 * index + 4]
        assert plain == mapped == "works"
        assert named == replaced and named.startswith("zeroband cannot") and cause in named


def test_the_doctor_prints_the_table_and_fails_what_is_missing(cluster):
    def check(script):
        from zeroband_ext.cli import install_check

        rename(CONVERSIONS, "_unflatten_optim_state_dict")
        return list(install_check._check_names())

    findings = cluster.launch("a").do(check)
    (failed,) = (text for verdict, text in findings if verdict == "FAIL")
    assert "flattened" in failed and "_unflatten_optim_state_dict is missing" in failed
    printed = "\n".join(text for _, text in findings)
    assert all(str(name) in printed for each in compat.FEATURES.values() for name in each.names)
