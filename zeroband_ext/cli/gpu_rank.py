"""One rank of the doctor's check of GPUs: it trains as a script would, and times its steps."""

import math
import multiprocessing
import os
import signal
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import zeroband_ext
from zeroband_ext._config.settings import PREFIX
from zeroband_ext.cli import gpu_reference as reference
from zeroband_ext.cli.gpu_reference import PERIOD, ROW, Case

# The first periods keep the GPU behind the host, which shows a missing wait. The rest are timed.
HURRIED_STEPS = 2 * PERIOD
BUSY_PRODUCTS = 8


class Place(NamedTuple):
    island: str
    rank: int
    ranks: int
    gpu: int
    rows: int  # Of each parameter.
    folder: str
    token: str
    cases: Mapping[Case, str]  # Each has a coordinator's address.


class Result(NamedTuple):
    error: float  # As a part of the largest weight.
    rounds: int
    host_seconds: float  # What rounds add to a period.
    device_seconds: float


class Model(nn.Module):
    def __init__(self, start: Tensor, rows: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(row.repeat(rows, 1) for row in start)

    def forward(self, gradients: Tensor) -> Tensor:
        pairs = zip(self.weights, gradients, strict=True)
        return torch.stack([(weights * row).sum() for weights, row in pairs]).sum()


def _added_to_a_period(seconds: Sequence[float]) -> float:
    """The quickest step stands for one without a round."""
    periods = [sum(seconds[at : at + PERIOD]) for at in range(0, len(seconds), PERIOD)]
    return statistics.median(periods) - PERIOD * min(seconds)


def _train(place: Place, case: Case, device: torch.device, pause: float) -> Result:
    """`pause` stands for a forward and backward pass that is long enough to hide a round."""
    model = Model(reference.start(place.island).to(device, case.dtype), place.rows)
    wrapped = nn.parallel.DistributedDataParallel(model) if place.ranks > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), reference.INNER_LR)
    steps = range(1, case.steps + 1)
    gradients = torch.stack([reference.gradient(place.island, step) for step in steps])
    gradients = gradients.to(device, case.dtype)
    busy = torch.ones([math.isqrt(place.rows * ROW)] * 2, device=device)
    zeroband_ext.sync()

    host, events = [], []
    for step in steps:
        wrapped(gradients[step - 1]).backward()
        if step <= HURRIED_STEPS + case.overlap:
            for _ in range(BUSY_PRODUCTS):
                torch.mm(busy, busy)
            optimizer.step()
        else:
            torch.accelerator.current_stream(device).synchronize()
            time.sleep(pause if 0 < step % PERIOD <= case.overlap else 0)
            events.append([torch.Event(device, enable_timing=True) for _ in range(2)])
            events[-1][0].record()
            began = time.perf_counter()
            optimizer.step()
            host.append(time.perf_counter() - began)
            events[-1][1].record()
        optimizer.zero_grad()
    torch.accelerator.synchronize(device)

    expected = reference.final_weights(case)[place.island]
    pairs = zip(model.weights, expected.to(device), strict=True)
    errors = torch.stack([(weights.detach().float() - row).abs().max() for weights, row in pairs])
    error, rounds = float(errors.max() / expected.abs().max()), zeroband_ext.status().round
    zeroband_ext.sync()  # Or it warns of steps that were never shared.
    return Result(
        error,
        rounds,
        _added_to_a_period(host),
        _added_to_a_period([first.elapsed_time(last) / 1000 for first, last in events]),
    )


def _join(place: Place, case: Case, device: torch.device) -> None:
    options = zeroband_ext.Options(
        coordinator=place.cases[case],
        token=place.token,
        island=place.island,
        sync_every=PERIOD,
        overlap=case.overlap,
        outer_lr=reference.OUTER_LR,
        outer_momentum=reference.OUTER_MOMENTUM,
        codec="fp32",
        vary_data=False,
        log="warning",
    )
    store = dist.FileStore(f"{place.folder}/{place.island}, {case}", place.ranks)
    bound: dict[str, Any] = {"device_id": device} if device.type == "cuda" else {}
    dist.init_process_group(
        "zeroband",
        store=store,
        rank=place.rank,
        world_size=place.ranks,
        pg_options=options,
        **bound,
    )


def _end_with_the_doctor() -> None:
    doctor = multiprocessing.parent_process()
    assert doctor is not None
    doctor.join()
    signal.raise_signal(signal.SIGKILL)


def main(place: Place, open_gpu: Callable[[int], torch.device], doctor: Connection) -> None:
    """Sends the doctor a `Result` for each case, or the text of what went wrong."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The doctor ends its ranks.
    threading.Thread(target=_end_with_the_doctor, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        del os.environ[name]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # As under torchrun.
    try:
        device, pause = open_gpu(place.gpu), 0.0
        for case in place.cases:
            _join(place, case, device)
            result = _train(place, case, device, pause)
            dist.destroy_process_group()
            doctor.send(result)
            if not case.overlap:
                pause = result.host_seconds
    except Exception:
        doctor.send(traceback.format_exc())
