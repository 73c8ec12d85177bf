"""`zeroband doctor --gpu`: real rounds between two islands on this machine's GPUs."""

import contextlib
import multiprocessing
import secrets
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import Address
from zeroband_ext._session import network
from zeroband_ext.cli import coordinator, gpu_rank
from zeroband_ext.cli.findings import FAIL, NOTE, OK, Finding
from zeroband_ext.cli.gpu_rank import Place, Result
from zeroband_ext.cli.gpu_reference import CASES, ISLANDS, PERIODS, ROW, TENSORS, TOLERANCE, Case

ROWS = 8192  # 33 million parameters.
CASE_SECONDS = 120  # The first case also starts the processes.
MEANING = (
    "the times are what rounds add to one period, on the slowest rank. Without overlap they "
    "include an exact exchange over loopback; with it, steps are made long enough to hide that"
)


class Machine(NamedTuple):
    gpus: list[str]  # Their names.
    open_gpu: Callable[[int], torch.device]  # Called in each rank.
    processes: Any  # A multiprocessing context.


class RankError(Exception):
    pass


def _open_cuda(index: int) -> torch.device:
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def this_machine() -> Machine:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count and not dist.is_nccl_available():
        raise RuntimeError(f"torch {torch.__version__} has no NCCL, which islands need on GPUs")
    names = [torch.cuda.get_device_name(index) for index in range(count)]
    return Machine(names, _open_cuda, multiprocessing.get_context("spawn"))


def check() -> Generator[Finding, None, None]:
    machine = this_machine()
    if not (count := len(machine.gpus)):
        built = torch.version.cuda or torch.version.hip
        why = "check the driver and CUDA_VISIBLE_DEVICES" if built else "it is built for the CPU"
        yield FAIL, f"torch {torch.__version__} finds no GPU: {why}"
        return
    kinds = ", ".join(f"{machine.gpus.count(name)} x {name}" for name in sorted({*machine.gpus}))
    yield OK, f"{kinds}; each island trains {_parameters() / 1e6:.3g} M parameters"
    yield from _check_on(machine, "on one GPU", ranks=1, gpus=1)
    if count > 1:  # With two or three, the islands share them.
        ranks = max(2, (count + 1) // 2)
        yield from _check_on(machine, f"on {count} GPUs, with DDP", ranks, count)
    yield NOTE, MEANING


def _parameters() -> int:
    return TENSORS * ROWS * ROW


def _check_on(machine: Machine, where: str, ranks: int, gpus: int) -> Iterator[Finding]:
    with _islands(machine, ranks, gpus) as pipes:
        for case in CASES:
            try:
                verdict, text = _judge(case, _results(pipes))
            except RankError as error:
                yield FAIL, f"{where}, {case}: {error}"
                return
            yield verdict, f"{where}, {case}: {text}"


@contextlib.contextmanager
def _islands(machine: Machine, ranks: int, gpus: int) -> Iterator[dict[Connection, Place]]:
    """Starts two islands, and a coordinator for each case. None outlives the block."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="zeroband-"))
        token, addresses, hosted = secrets.token_hex(), {}, []
        for case in CASES:
            listener = network.listen(network.LOOPBACK, 0)
            address = Address(network.LOOPBACK, listener.getsockname()[1])
            hosted.append(coordinator.host(listener, address, Settings(token=token)))
            addresses[case] = str(address)
        stack.callback(hosted.clear)
        pipes = {}
        for position in range(len(ISLANDS) * ranks):
            island, rank = ISLANDS[position // ranks], position % ranks
            place = Place(island, rank, ranks, position % gpus, ROWS, folder, token, addresses)
            ours, theirs = machine.processes.Pipe(duplex=False)
            arguments = place, machine.open_gpu, theirs
            process = machine.processes.Process(target=gpu_rank.main, args=arguments)
            with theirs:
                process.start()
            pipes[stack.enter_context(ours)] = place
            stack.callback(process.join)
            stack.callback(process.kill)
        yield pipes


def _results(pipes: dict[Connection, Place]) -> list[Result]:
    """The next from each rank."""
    deadline, waiting, results = time.monotonic() + CASE_SECONDS, dict(pipes), []
    while waiting:
        ready: list[Any] = wait(list(waiting), deadline - time.monotonic())
        if not ready:
            late = ", ".join(map(_name_of, waiting.values()))
            raise RankError(f"no result in {CASE_SECONDS} s from {late}")
        for pipe in ready:
            name = _name_of(waiting.pop(pipe))
            try:
                result = pipe.recv()
            except EOFError:
                raise RankError(f"{name} has crashed") from None
            if isinstance(result, str):
                raise RankError(f"{name} has failed:\n{result}")
            results.append(result)
    return results


def _name_of(place: Place) -> str:
    return f"rank {place.rank} of {place.island} (GPU {place.gpu})"


def _judge(case: Case, results: list[Result]) -> Finding:
    allowed = TOLERANCE[case.dtype]
    for result in results:
        if result.rounds != PERIODS:
            return FAIL, f"a rank has held {result.rounds} rounds of {PERIODS}"
        if not result.error <= allowed:  # It may be NaN.
            return FAIL, (
                f"the weights are wrong: off by {result.error:.2g} of the largest, where rounding "
                f"explains {allowed:.2g}. Do not train on these GPUs with this release"
            )
    host = _cost(max(result.host_seconds for result in results))
    device = _cost(max(result.device_seconds for result in results))
    return OK, f"matches the reference\n       training thread {host}; GPU {device}"


def _cost(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms ({seconds * 1e9 / _parameters():.2f} s per billion parameters)"
