"""NCCL inside the island, and CUDA parameters. Islands share the GPUs; ranks of one cannot."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.nn.functional import _all_gather_base

import zeroband_ext
from tests.support import checkpointing, layouts, reference, toy
from tests.support.cluster import together
from tests.support.script import Script

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")


def start(cluster, ranks=1, backend="zeroband", **settings):
    def init(script):
        script.device = torch.device("cuda", script.rank)
        torch.cuda.set_device(script.device)
        script.init(backend, device_id=script.device)
        assert isinstance(dist.group.WORLD._get_backend(script.device), dist.ProcessGroupNCCL)

    if ranks > GPUS:
        pytest.skip(f"needs {ranks} GPUs")
    islands = [cluster.launch(name, ranks, **settings) for name in "ab"]
    together(islands, init)
    return islands


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        (layouts.ddp, 1),
        (layouts.fsdp1_offload, 1),
        (layouts.fsdp2, 1),
        (layouts.fsdp2_offload, 1),
        (layouts.fsdp2, 2),
        (layouts.fsdp_tp, 2),
        (layouts.fsdp_tp, 4),
    ],
)
def test_cuda_parameters_match_the_reference(cluster, layout, ranks):
    ballast = 5_000_001  # More than one pinned chunk.
    islands = start(cluster, ranks)
    together(islands, Script.build, layout, toy.adam, ballast=ballast)
    weights = together(islands, Script.train, 6)
    toy.assert_identical(*weights)
    toy.assert_close(weights[0], reference.diloco(["ab"] * 2, toy.adam, ballast), 1e-4)


@pytest.mark.parametrize("settings", [{}, {"overlap": 1}, {"mode": "dpu"}])
def test_rounds_follow_a_side_stream_and_keep_nothing_on_the_gpu(cluster, settings):
    def train(script):
        with torch.cuda.stream(torch.cuda.Stream()):
            script.build(ballast=1_000_000)
            script.step()
            before = torch.cuda.memory_allocated()
            for _ in range(6):
                torch.cuda._sleep(50_000_000)
                script.step()
            zeroband_ext.sync()
            assert torch.cuda.memory_allocated() == before
            return script.weights()

    toy.assert_identical(*together(start(cluster, **settings), train))


@pytest.mark.parametrize("method", [checkpointing.Distributed(), checkpointing.Full()])
def test_a_resume_is_exact(cluster, method):
    islands = start(cluster)
    together(islands, Script.build, layouts.fsdp2, toy.adam)
    together(islands, Script.train, 4)
    together(islands, checkpointing.save, method, cluster.folder)
    never_stopped = together(islands, Script.train, 5)
    cluster.kill_all()
    islands = start(cluster)
    together(islands, Script.build, layouts.fsdp2, toy.adam, seed=9)
    together(islands, checkpointing.resume, method, cluster.folder, 4)
    toy.assert_identical(never_stopped, together(islands, Script.train, 5))


@pytest.mark.usefixtures("torch_layer")
def test_the_global_group_and_the_outer_step_take_cuda_tensors(cluster):
    def calls(script):
        tensor = torch.ones(3, device=script.device)
        dist.all_reduce(tensor, group=zeroband_ext.global_group())
        torch.ops.zeroband.outer_step_(tensor, tensor.cpu(), torch.zeros(3), torch.ones(3), 0.5, 0)
        return tensor.tolist()

    assert together(start(cluster), calls) == [[1.5] * 3] * 2


@pytest.mark.usefixtures("torch_layer")
def test_a_side_stream_waits_for_the_callback_of_a_global_call(cluster):
    def calls(script):
        device = torch.device("cuda", GPUS - 1)
        tensor = torch.ones(3, device=device)

        def slowly_triple(future):
            assert torch.cuda.current_device() == device.index
            torch.cuda._sleep(500_000_000)
            return future.value()[0].mul_(3)

        work = dist.all_reduce(tensor, group=zeroband_ext.global_group(), async_op=True)
        tripled = work.get_future().then(slowly_triple)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return tripled.wait().tolist()

    assert together(start(cluster), calls) == [[6.0] * 3] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_names_nccl_gets_nccl_alone_and_can_gather_its_state(cluster, ranks):
    def gather(script):
        assert dist.get_backend() == "nccl"
        assert dist.group.WORLD._device_types == [torch.device("cuda")]
        entry = script.optimizer.state_dict()["state"][0]
        first = next(script.model.parameters())
        assert torch.equal(entry["zeroband_anchor"].full_tensor(), first.full_tensor())

    islands = start(cluster, ranks, "nccl", replace=1)
    together(islands, Script.build, layouts.fsdp2, toy.adam)
    weights = together(islands, Script.train, 6)
    toy.assert_close(weights[0], reference.diloco(["ab"] * 2, toy.adam), 1e-4)
    together(islands, gather)
    together(islands, checkpointing.save, checkpointing.Full(), cluster.folder)
    never_stopped = together(islands, Script.train, 3)
    cluster.kill_all()
    islands = start(cluster, ranks, "nccl", replace=1)
    together(islands, Script.build, layouts.fsdp2, toy.adam, seed=9)
    together(islands, checkpointing.resume, checkpointing.Full(), cluster.folder, 6)
    toy.assert_identical(never_stopped, together(islands, Script.train, 3))


@pytest.mark.parametrize(("backend", "replace"), [("nccl", 1), ("zeroband", 0)])
def test_what_works_under_nccl_works_under_ours(cluster, backend, replace):
    def use(script):
        from torch._dynamo import config as dynamo

        model = torch.nn.Linear(2, 2, device="meta")
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, torch.nn.Linear(2, 2).state_dict(), options=options)
        assert model.weight.is_cuda

        dcp.save({"x": torch.ones(2)}, checkpoint_id=folder / script.name)
        dcp.load(state := {"x": torch.empty(2, device="meta")}, checkpoint_id=folder / script.name)
        assert state["x"].is_cuda

        torch.cuda._sleep(500_000_000)
        dist.barrier()
        assert torch.cuda.current_stream().query()

        given = torch.ones(2, device=script.device, requires_grad=True)
        _all_gather_base(torch.empty_like(given), given).sum().backward()
        assert given.grad.tolist() == [1, 1]

        with dynamo.patch(enable_compiler_collectives=True):
            assert torch.compile(lambda x: x + 1, backend="eager")(given).tolist() == [2, 2]

        dist.all_reduce(given.grad, group=dist.split_group(split_ranks=[[0]]))

    folder = cluster.folder
    together(start(cluster, 1, backend, replace=replace), use)
