"""ZEROBAND_REPLACE, and how a group named "zeroband" stands in for NCCL.

There is no NCCL here: Gloo stands in for it, and the tests see what torch was asked to build.
"""

import functools
import inspect
import multiprocessing
import os
import socket
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import distributed_c10d as c10d
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import zeroband_ext
from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, free_port, together
from tests.support.script import Script
from zeroband_ext._session import process_state
from zeroband_ext.dropin import backend, children, host_dtensors, like_nccl


def build_nccl_from_gloo():
    """Returns the list of the backends that torch is asked for from now on."""
    torchs, asked = inspect.unwrap(c10d._new_process_group_helper), []

    @functools.wraps(torchs)
    def build(size, rank, ranks, name, *args, **kwargs):
        asked.append(str(name))
        group, store = torchs(size, rank, ranks, name.replace("nccl", "gloo"), *args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = (name, store)
        return group, store

    c10d._new_process_group_helper = functools.partial(backend._new_group, build)
    return asked


@pytest.mark.parametrize("name", ["gloo", "nccl", "cpu:gloo,cuda:nccl", None])
def test_the_group_that_was_asked_for_is_an_islands(cluster, name):
    def train(script):
        asked = build_nccl_from_gloo()
        script.init(name)
        side = dist.new_group()
        assert asked == [name or "undefined"] * 2
        assert dist.get_backend() == dist.get_backend(side) == asked[0]
        dist.destroy_process_group(side)
        script.build(layouts.ddp)
        return script.train(3), script.status().islands

    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    islands = [cluster.launch(each, 2, environment=hidden, replace=1) for each in "ab"]
    for weights, names in together(islands, train):
        toy.assert_close(weights, reference.diloco(["ab"]))
        assert names == ["a", "b"]


def test_replace_may_be_an_option_which_takes_precedence(cluster):
    def init(script, replace):
        script.init("gloo", pg_options=zeroband_ext.Options(replace=replace, min_islands=1))
        return script.status().islands

    assert cluster.launch("a").do(init, True) == ["a"]
    with pytest.raises(RankError, match="Options were given, but the script asks for"):
        cluster.launch("b", replace=1).do(init, False)


def test_without_a_coordinator_the_job_is_plain_and_says_so(cluster):
    island = cluster.launch("a", 2, coordinator=None, replace=1)
    island.do(Script.init, "gloo")
    assert island.do(lambda _: (dist.get_backend(), process_state.current)) == ("gloo", None)
    assert len(island.warnings) == 1 and "lone island" in island.warnings[0]


def test_other_backends_are_not_replaced(cluster):
    def init(script):
        from torch.testing._internal.distributed import fake_pg

        dist.init_process_group("fake", store=fake_pg.FakeStore(), rank=0, world_size=4)
        return process_state.current

    island = cluster.launch("a", replace=1)
    assert island.do(init) is None
    assert 'asks for the backend "fake"' in island.warnings[0]


def report_if_an_island(pipe):
    pipe.recv()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    pipe.send(process_state.current is not None)


def start_a_child():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=report_if_an_island, args=[theirs]).start()

    def ask():
        ours.send(None)
        return ours.recv()

    return ask


@pytest.mark.launching
def test_a_ranks_children_are_no_islands(cluster):
    source = """
import torch, torch.distributed as dist, zeroband_ext
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
assert zeroband_ext.status().islands == ["island0"] and dist.get_backend() != "zeroband"
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
"""

    def run(script):
        started_early = start_a_child()
        script.init("gloo")
        assert not started_early()
        # Through a shell, so that it is a grandchild.
        subprocess.run(
            ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", source], check=True
        )
        assert script.status().islands == ["a"]
        script.leave()
        os.environ["ZEROBAND_COORDINATOR"] = f"127.0.0.1:{port}"
        assert start_a_child()(), "a launcher that has left the run may start ranks"

    port = free_port()
    island = cluster.launch("a", replace=1, default=1, min_islands=1)
    island.do(run)
    assert len(island.warnings) == 1 and "a rank of an island started it" in island.warnings[0]


@pytest.mark.launching
def test_rank_0_may_start_the_other_ranks_as_lightning_does(cluster):
    def two_groups(rank, pipe):
        for life in range(2):
            store = dist.FileStore(f"{folder}/{life}", 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            assert zeroband_ext.status().islands == ["a"]
            dist.barrier()
            if rank == 0:
                assert not pipe.recv()
            dist.destroy_process_group()
            if rank == 1:  # While its parent is still in the old group.
                pipe.send(children.is_child_of_a_rank())
            os.environ["ZEROBAND_COORDINATOR"] = second
            os.environ["ZEROBAND_RUN"] = "second"

    def launch(script):
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=two_groups, args=(1, theirs))
        child.start()
        two_groups(0, ours)
        child.join()
        return child.exitcode

    folder, second = cluster.folder, f"127.0.0.1:{free_port()}"
    assert cluster.launch("a", replace=1, min_islands=1).do(launch) == 0


@pytest.mark.launching
def test_the_process_of_an_asynchronous_save_is_no_island(cluster):
    def save(script):
        script.init("gloo")
        kind = AsyncCheckpointerType.PROCESS
        path = folder / "saved"
        dcp.async_save(
            {"x": torch.ones(3)}, checkpoint_id=path, async_checkpointer_type=kind
        ).result()
        dcp.load(state := {"x": torch.zeros(3)}, checkpoint_id=path)
        for child in multiprocessing.active_children():
            child.kill()
        return state["x"].tolist(), script.status().islands

    folder = cluster.folder
    island = cluster.launch("a", environment={"MASTER_ADDR": "127.0.0.1"}, replace=1, min_islands=1)
    assert island.do(save) == ([1, 1, 1], ["a"])
    assert island.warnings == []


def pretend_to_have_gpus(script):
    like_nccl.has_nccl = lambda: True
    script.asked = build_nccl_from_gloo()
    script.init(timeout=timedelta(seconds=40))


@pytest.mark.filterwarnings("ignore")
def test_on_gpus_zeroband_takes_nccls_side_in_torchs_choices(cluster):
    def choices(script, on_gpu):
        with (
            mock.patch("torch.cuda.is_initialized", return_value=on_gpu),
            mock.patch("torch.cuda.current_stream") as stream,
        ):
            dist.barrier()
            dist.monitored_barrier()
            inside_torch = {"__name__": "torch.distributed.nn.functional", "dist": dist}
            return (
                c10d._get_pg_default_device().type,
                stream.return_value.synchronize.call_count,
                eval("dist.get_backend()", inside_torch),
                dist.get_backend(),
            )

    def compilers_group(script):
        from torch._dynamo import config as dynamo
        from torch._dynamo.distributed import get_compile_pg

        with dynamo.patch(enable_compiler_collectives=True):
            get_compile_pg()
        return script.asked

    island = cluster.launch("a", 2, environment={"CUDA_VISIBLE_DEVICES": ""}, coordinator=None)
    island.do(pretend_to_have_gpus)
    assert island.do(choices, False) == ("cpu", 0, "zeroband", "zeroband")
    assert island.do(choices, True) == ("cuda", 1, "nccl", "zeroband")
    assert island.do(compilers_group) == ["cpu:gloo,cuda:nccl", "nccl"]


def test_on_gpus_a_split_may_name_nccl_and_never_splits_gloo(cluster):
    def split(script):
        own = dist.split_group(split_ranks=[[0, 2], [1]], timeout=timedelta(seconds=33))
        assert own._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=33)
        dist.all_reduce(total := torch.tensor(script.rank + 1), group=own)
        some = dist.split_group
        if "backend" in inspect.signature(some).parameters:
            some = functools.partial(some, backend="nccl")
            named = some(split_ranks=[[0, 1, 2]])
            assert dist.get_backend(named) == script.asked[-1] == "nccl"
        inside = isinstance(some(split_ranks=[[0, 1]]), dist.ProcessGroup)
        return int(total), dist.get_backend(own), inside

    island = cluster.launch("a", 3, environment={"CUDA_VISIBLE_DEVICES": ""}, coordinator=None)
    island.do(pretend_to_have_gpus)
    assert island.start(split).of_each_rank() == [
        (4, "zeroband", True),
        (2, "zeroband", True),
        (4, "zeroband", False),
    ]


@pytest.mark.parametrize(
    ("mesh_device", "backends", "moved"),
    [("cuda", ["cuda"], True), ("cuda", ["cuda", "cpu"], False), ("cpu", ["cpu"], False)],
)
def test_a_host_dtensor_goes_to_its_mesh_if_only_nccl_is_there(mesh_device, backends, moved):
    group = SimpleNamespace(_device_types=[*map(torch.device, backends)])
    mesh = mock.Mock(device_type=mesh_device, get_all_groups=lambda: [group])
    tensor = mock.Mock(is_cpu=True, device_mesh=mesh, to=lambda device: f"on {device}")
    with mock.patch.object(process_state, "current", object()):
        gathered = host_dtensors._redistribute(lambda given: given, tensor)
    assert gathered == ("on cuda" if moved else tensor)


def test_the_patches_for_gpus_leave_tensor_parallelism_compilable(cluster):
    def train(script):
        pretend_to_have_gpus(script)
        assert hasattr(dist.tensor.DTensor.redistribute, "__wrapped__")
        script.build(layouts.tp)
        script.model.compile(backend="eager", fullgraph=True)
        return script.train(3)

    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    island = cluster.launch("a", 2, environment=hidden, min_islands=1)
    toy.assert_close(island.do(train), reference.diloco(["a"]))


@pytest.mark.parametrize(("master", "on_gpus"), [("10.77.0.2", False), ("fd77::2", True)])
def test_gloo_connects_nodes_whose_names_resolve_to_loopback(cluster, network, master, on_gpus):
    def total(script):
        socket.gethostname = lambda: "localhost"
        del os.environ["GLOO_SOCKET_IFNAME"]
        if on_gpus:  # Here the master knows itself by such a name too, and the island is lone.
            os.environ["MASTER_ADDR"] = master if script.rank else "localhost"
            del os.environ["ZEROBAND_COORDINATOR"]
            pretend_to_have_gpus(script)
        else:
            os.environ["MASTER_ADDR"] = master
            script.init()
        dist.all_reduce(value := torch.tensor(script.rank + 1))
        return int(value), os.environ["GLOO_SOCKET_IFNAME"]

    nodes = [network.host(2), network.host(3)]
    settings = {"coordinator": "10.77.0.2:29700", "token": "a secret", "min_islands": 1}
    island = cluster.launch("a", 2, namespaces=nodes, **settings)
    assert island.start(total).of_each_rank() == [(3, "eth0")] * 2
