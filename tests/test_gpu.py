"""NCCL inside the island, and CUDA parameters. Islands share the GPUs; ranks of one cannot."""

import pytest
import torch
import torch.distributed as dist

import zeroband_ext
from tests.support import checkpointing, layouts, reference, toy
from tests.support.cluster import together
from tests.support.script import Script

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")


def start(cluster, ranks=1, **settings):
    def init(script):
        script.device = torch.device("cuda", script.rank)
        torch.cuda.set_device(script.device)
        script.init(device_id=script.device)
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
