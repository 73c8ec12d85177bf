"""What only CUDA has: NCCL, FSDP, graphs, generators. test_device.py has the other GPU tests."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.nn.functional import _all_gather_base

import zeroband_ext
from tests.support import checkpointing, devices, layouts, reference, toy
from tests.support.cluster import RankError, together
from tests.support.devices import GPUS, on_cuda
from tests.support.script import Script

pytestmark = devices.needs_a_gpu
BALLAST = 5_000_001


def streamed(steps, overlap, inner=toy.sgd, ballast=0):
    expected = reference.DiLoCo(toy.model(0, ballast), "ab", inner)
    return list(expected.stream(steps, 3, overlap=overlap).sent().values())


@pytest.mark.parametrize("overlap", [0, 2])
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        (layouts.ddp, 1),
        (layouts.compiled, 1),
        (layouts.fsdp1, 1),
        (layouts.fsdp1_offload, 1),
        (layouts.fsdp2, 1),
        (layouts.fsdp2_offload, 1),
        (layouts.fsdp1, 2),
        (layouts.fsdp1_original, 2),
        (layouts.fsdp2, 2),
        (layouts.fsdp_tp, 2),
        (layouts.fsdp_tp, 4),
        (layouts.hsdp, 4),
    ],
)
def test_each_layout_matches_the_reference(cluster, layout, ranks, overlap):
    ballast = 0 if layout is layouts.compiled else BALLAST
    islands = on_cuda(cluster, ranks, overlap=overlap)
    together(islands, Script.build, layout, toy.adam, ballast=ballast)
    weights = together(islands, Script.train, 9)
    toy.assert_close(weights, streamed(9, overlap, toy.adam, ballast), 1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_mixed_precision_follows_the_float32_reference(cluster, ranks):
    islands = on_cuda(cluster, ranks)
    together(islands, Script.build, layouts.fsdp2_mixed, ballast=BALLAST)
    weights = together(islands, Script.train, 6)
    toy.assert_identical(*weights)
    expected = reference.diloco(["ab"] * 2, ballast=BALLAST)
    # The ballast's gradients are exact in bf16.
    toy.assert_close(weights[0].pop("ballast"), expected.pop("ballast"), 1e-4)
    toy.assert_close(weights[0], expected, 0.03)


@pytest.mark.parametrize(
    ("backend", "bound", "replace"),
    [("zeroband", False, 0), ("cpu:gloo,cuda:nccl", True, 1), ("cuda:zeroband,cpu:gloo", True, 0)],
)
def test_each_way_to_make_the_group_trains(cluster, backend, bound, replace):
    islands = on_cuda(cluster, min(GPUS, 2), backend, bound=bound, replace=replace)
    together(islands, Script.build, layouts.ddp)
    toy.assert_close(together(islands, Script.train, 6), streamed(6, 0), 1e-4)


@pytest.mark.parametrize("settings", [{}, {"overlap": 1}, {"mode": "dpu"}])
def test_rounds_keep_nothing_on_the_gpu(cluster, settings):
    def train(script):
        script.join(ballast=BALLAST)
        held = []
        for _ in range(3):
            script.train(6)
            zeroband_ext.sync()
            torch.cuda.synchronize()
            held.append(torch.cuda.memory_allocated())
        return held

    for first, *later in together(on_cuda(cluster, **settings), train):
        assert later == [first] * 2


@pytest.mark.parametrize("overlap", [0, 2])
def test_a_graph_of_the_forward_and_backward_pass_matches_the_reference(cluster, overlap):
    def train(script):
        script.build()
        x, y = script.batch()
        with torch.cuda.stream(side := torch.cuda.Stream()):  # torch's recipe for the warm-up.
            side.wait_stream(torch.cuda.default_stream())
            for _ in range(3):
                script.step()
        torch.cuda.current_stream().wait_stream(side)
        # With overlap, the capture meets a round in flight.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            toy.loss(script.model(x), y).backward()
        for script.steps in range(3, 9):
            for static, values in zip((x, y), script.batch(), strict=True):
                static.copy_(values)
            graph.replay()
            script.before_step()
            script.optimizer.step()
        return script.weights()

    weights = together(on_cuda(cluster, overlap=overlap), train)
    toy.assert_close(weights, streamed(9, overlap), 1e-4)


def test_a_captured_step_is_refused(cluster):
    def capture(script):
        script.join()
        script.step()
        script.backward()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            script.optimizer.step()

    for pending in [island.start(capture) for island in on_cuda(cluster)]:
        with pytest.raises(RankError, match="captured in a CUDA graph"):
            pending.result()


def test_islands_with_one_seed_draw_different_numbers_on_the_gpu(cluster):
    def draw(script):
        torch.manual_seed(0)
        script.build()
        script.step()
        return torch.rand(8, device=script.device).tolist()

    first, second = together(on_cuda(cluster), draw)
    assert first != second


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", [checkpointing.Distributed(), checkpointing.Full()])
def test_a_sharded_resume_is_exact(cluster, method, ranks):
    islands = on_cuda(cluster, ranks, overlap=2)
    together(islands, Script.build, layouts.fsdp2, toy.adam)
    together(islands, Script.train, 4)
    together(islands, checkpointing.save, method, cluster.folder)
    never_stopped = together(islands, Script.train, 5)
    cluster.kill_all()
    islands = on_cuda(cluster, ranks, overlap=2)
    together(islands, Script.build, layouts.fsdp2, toy.adam, seed=9)
    together(islands, checkpointing.resume, method, cluster.folder, 4)
    toy.assert_identical(never_stopped, together(islands, Script.train, 5))


def test_saves_through_a_pinned_stager_resume_exactly(cluster):
    def save_twice(script):
        stager, group = DefaultStager(), dist.new_group(backend="gloo")
        for _ in range(2):  # The second uses the first one's memory again.
            script.train(3)
            saving = dcp.async_save(
                method.get(script),
                checkpoint_id=folder / script.name,
                process_group=group,
                async_stager=stager,
            )
            saving.upload_completion.result()
        stager.close()
        return script.train(3)

    method, folder = checkpointing.Distributed(), cluster.folder
    islands = on_cuda(cluster, overlap=1)
    together(islands, Script.build, layouts.fsdp2, toy.adam)
    never_stopped = together(islands, save_twice)
    cluster.kill_all()
    islands = on_cuda(cluster, overlap=1)
    together(islands, Script.build, layouts.fsdp2, toy.adam, seed=9)
    together(islands, checkpointing.resume, method, folder, 6)
    toy.assert_identical(never_stopped, together(islands, Script.train, 3))


@pytest.mark.usefixtures("torch_layer")
def test_the_global_group_and_the_outer_step_take_cuda_tensors(cluster):
    def calls(script):
        tensor = torch.ones(3, device=script.device)
        dist.all_reduce(tensor, group=zeroband_ext.global_group())
        torch.ops.zeroband.outer_step_(tensor, tensor.cpu(), torch.zeros(3), torch.ones(3), 0.5, 0)
        return tensor.tolist()

    assert together(on_cuda(cluster), calls) == [[1.5] * 3] * 2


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

    assert together(on_cuda(cluster), calls) == [[6.0] * 3] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_names_nccl_gets_nccl_alone_and_can_gather_its_state(cluster, ranks):
    def gather(script):
        assert dist.get_backend() == "nccl"
        assert dist.group.WORLD._device_types == [torch.device("cuda")]
        entry = script.optimizer.state_dict()["state"][0]
        first = next(script.model.parameters())
        assert torch.equal(entry["zeroband_anchor"].full_tensor(), first.full_tensor())

    islands = on_cuda(cluster, ranks, "nccl", replace=1)
    together(islands, Script.build, layouts.fsdp2, toy.adam)
    weights = together(islands, Script.train, 6)
    toy.assert_close(weights[0], reference.diloco(["ab"] * 2, toy.adam), 1e-4)
    together(islands, gather)
    together(islands, checkpointing.save, checkpointing.Full(), cluster.folder)
    never_stopped = together(islands, Script.train, 3)
    cluster.kill_all()
    islands = on_cuda(cluster, ranks, "nccl", replace=1)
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
    together(on_cuda(cluster, 1, backend, replace=replace), use)
