"""The backend's name, and the groups inside an island."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import zeroband_ext
from tests.support import layouts, reference, toy
from tests.support.cluster import RankError, free_port, together, variables
from tests.support.script import Script


def python(source, **environment):
    return subprocess.run(
        [sys.executable, "-c", source],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_a_lone_island_is_gloo_bit_for_bit_and_says_so(cluster):
    def train(script, backend):
        script.init(backend)
        script.build(layouts.fsdp2, toy.adam)
        weights = script.train(5)
        zeroband_ext.sync()
        threads = [open(f"/proc/self/task/{t}/comm").read() for t in os.listdir("/proc/self/task")]  # noqa: SIM115
        assert not any(name.startswith("zb-") for name in threads)
        assert set(script.optimizer.state_dict()["state"][0]) == {"step", "exp_avg", "exp_avg_sq"}
        assert (dist.get_backend(), script.status().island_index) == (backend, 0)
        return weights

    lone, gloo = (cluster.launch("a", 2, coordinator=None) for _ in range(2))
    toy.assert_identical(lone.do(train, "zeroband"), gloo.do(train, "gloo"))
    assert len(lone.warnings) == 1 and "no DiLoCo" in lone.warnings[0]
    assert "ZEROBAND_COORDINATOR" in lone.log and "zeroband run" in lone.log
    assert gloo.warnings == []


def test_a_coordinator_under_another_backend_is_warned_of(cluster):
    island = cluster.launch("a", 2)
    island.do(Script.init, "gloo")
    assert len(island.warnings) == 1 and 'asks for the backend "gloo"' in island.warnings[0]


@pytest.mark.parametrize("backend", ["zeroband", "cuda:zeroband,cpu:gloo"])
def test_groups_inside_the_island_are_real_and_start_no_other_island(cluster, backend):
    def use_groups(script):
        script.init(backend, timeout=timedelta(seconds=40))
        side, gloo = dist.new_group(), dist.new_group(backend="gloo")
        assert (dist.get_backend(), dist.get_backend(side)) == (backend, backend)
        assert dist.get_backend(gloo) == "gloo"
        native = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert isinstance(native, dist.ProcessGroupGloo)
        assert native.options._timeout == timedelta(seconds=40)
        if backend == "zeroband":
            dist.monitored_barrier()
        tensor = torch.tensor([float(script.rank)])
        dist.send(tensor + 5, 1) if script.rank == 0 else dist.recv(tensor, 0)
        dist.all_reduce(tensor, group=side)
        assert tensor.item() == 5
        dist.destroy_process_group(side)
        script.build(layouts.ddp)
        return script.train(3), script.status().islands

    for weights, names in together([cluster.launch(name, 2) for name in "ab"], use_groups):
        toy.assert_close(weights, reference.diloco(["ab"]))
        assert names[:1] == ["a"] and len(names) == 2


def test_options_take_precedence_and_the_group_may_be_made_twice(cluster):
    def twice(script, address):
        results = []
        for run in ("first", "second"):
            options = zeroband_ext.Options(coordinator=address[run], sync_every=3, run=run)
            script.init(pg_options=options)
            script.steps = 0
            script.build(layouts.ddp)
            results.append(script.train(3))
            script.leave()
        return results

    addresses = {"first": cluster.address, "second": f"127.0.0.1:{free_port()}"}
    islands = [cluster.launch(name, 2, coordinator=None, sync_every="wrong") for name in "ab"]
    for results in together(islands, twice, addresses):
        toy.assert_close(results, [reference.diloco(["ab"])] * 2)


def test_a_mesh_alone_gets_zeroband_by_default(cluster):
    def train(script):
        init_device_mesh("cpu", (1,))
        script.build()
        return script.train(3)

    def launch(name):
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return cluster.launch(name, environment=master, default=1)

    for weights in together([launch("a"), launch("b")], train):
        toy.assert_close(weights, reference.diloco(["ab"]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sync_every": "often"}, "ZEROBAND_SYNC_EVERY is 'often'; it accepts a number of steps"),
        ({"sync_evry": 3}, "did you mean ZEROBAND_SYNC_EVERY"),
        ({"island_size": 2}, "ZEROBAND_ISLAND_SIZE"),
    ],
)
def test_a_bad_setting_fails_at_init(cluster, settings, cause):
    with pytest.raises(RankError, match=f"ValueError: .*{cause}"):
        cluster.launch("a", **settings).do(Script.init)


@pytest.mark.launching
def test_import_order_and_bad_settings_do_not_break_torch():
    source = """
import sys, zeroband_ext
assert 'torch' not in sys.modules
import torch
assert 'zeroband' in torch.distributed.Backend.backend_list
assert 'zeroband_ext._core' not in sys.modules
"""
    done = python(source, ZEROBAND_DEFAULT="perhaps", ZEROBAND_ISLAND_SIZE="-1")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.usefixtures("torch_layer")
@pytest.mark.launching
def test_an_exit_without_destroy_is_clean(cluster):
    source = """
import torch, torch.distributed as dist, zeroband_ext
dist.init_process_group("zeroband", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(torch.randn(4, 2), num_workers=2):
    model(batch).sum().backward()
    optimizer.step()
dist.all_reduce(torch.ones(9), group=zeroband_ext.global_group(), async_op=True)
"""
    settings = {"coordinator": cluster.address, "min_islands": 1, "sync_every": 2, "overlap": 1}
    done = python(source, **variables(settings))
    assert done.returncode == 0, done.stderr
    assert "summary: 1 round and 4 steps" in done.stderr
