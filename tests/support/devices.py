"""Islands whose models lie on the CPU, on the stand-in accelerator, or on CUDA."""

import gc
import os

import pytest
import torch
import torch.distributed as dist

from tests.support import stand_in
from tests.support.cluster import Cluster, free_port, together, variables
from zeroband_ext._training import device

CPU, STAND_IN, CUDA = "cpu", "stand_in", "cuda"
GPUS = torch.cuda.device_count()
needs_a_gpu = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
ACCELERATORS = [STAND_IN, pytest.param(CUDA, marks=needs_a_gpu)]

PERIOD = 4
# A run of a and b meets both orders between two streams, and each stream both early and late.
ORDER_OF = {"a": "default_first", "b": "side_first", "c": "lazy"}
# So that a test's fragments are larger than the buffer through which they come up.
BLOCK_BYTES = {CPU: 8192, STAND_IN: 8192, CUDA: 1 << 20}
LAG_CYCLES = 100_000_000  # About 50 ms.


def _lag(script):
    """The host then queues this step, its round and the next step before the GPU runs any."""
    if script.steps % 2:
        torch.cuda._sleep(LAG_CYCLES)


def init(script, kind, backend="zeroband", bound=True):
    """`bound` gives torch the rank's GPU as `device_id`."""
    device.BLOCK_BYTES = BLOCK_BYTES[kind]
    if kind == STAND_IN:
        script.device = stand_in.install(ORDER_OF[script.name])
    if kind != CUDA:
        return script.init(backend)
    script.device = torch.device("cuda", script.rank)
    script.before_step = lambda: _lag(script)
    torch.cuda.set_device(script.device)
    script.init(backend, **({"device_id": script.device} if bound else {}))
    assert isinstance(dist.group.WORLD._get_backend(script.device), dist.ProcessGroupNCCL)


def on_cuda(cluster, ranks=1, backend="zeroband", bound=True, **settings):
    """Islands share the GPUs. The ranks of one cannot."""
    if ranks > GPUS:
        pytest.skip(f"needs {ranks} GPUs")
    islands = [cluster.launch(name, ranks, **settings) for name in "ab"]
    together(islands, init, CUDA, backend, bound)
    return islands


def _leave(script, environment):
    if dist.is_initialized():
        script.leave()
    for name in [name for name in os.environ if name.startswith("ZEROBAND_")]:
        del os.environ[name]
    os.environ.update(environment, ZEROBAND_ISLAND=script.name)
    script.steps, script.device, script.before_step = 0, torch.device("cpu"), lambda: None
    script._last_round = []
    script.model = script.optimizer = None
    gc.collect()


class Runs:
    """One run after another of islands a and b in the same processes. New ones cost far more."""

    def __init__(self, folders):
        self._folders, self._cluster, self._islands = folders, None, {}

    def start(self, kind, ranks=1, names="ab", **settings):
        """Returns both islands. Only those in `names` have made their process group."""
        if kind == CUDA and ranks > GPUS:
            pytest.skip(f"needs {ranks} GPUs")
        self._cluster = self._cluster or Cluster(self._folders.mktemp("runs"))
        key = kind == CUDA, ranks  # The stand-in would take CUDA's place.
        if key not in self._islands:
            self._islands[key] = [self._cluster.launch(name, ranks) for name in "ab"]
        islands = self._islands[key]
        address = f"127.0.0.1:{free_port()}"
        given = {**self._cluster.settings, "sync_every": PERIOD, "coordinator": address, **settings}
        together(islands, _leave, variables(given))
        for island in islands:
            island.clear_log()
        together([each for each in islands if each.name in names], init, kind)
        return islands

    def close(self):
        """The next run gets new processes."""
        if self._cluster:
            self._cluster.close()
        self._cluster, self._islands = None, {}


@pytest.fixture(scope="module")
def runs_of_a_module(tmp_path_factory):
    made = Runs(tmp_path_factory)
    yield made
    made.close()


@pytest.fixture
def runs(runs_of_a_module, request):
    failures = request.session.testsfailed
    yield runs_of_a_module
    if request.session.testsfailed > failures:
        runs_of_a_module.close()
