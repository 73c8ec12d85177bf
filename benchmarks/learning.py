"""Trains a small model to its end, alone or on islands, for the benchmarks of loss."""

import contextlib
import functools
import logging
import re
import sysconfig
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import zeroband_ext
from benchmarks import harness, wan
from examples import bytelm

PRETRAINED = "distilbert/distilgpt2"
# In the benchmark of time a step lasts this long, and so does a round trip.
STEP_SECONDS = 0.1
LARGE_MODEL = 25e6
# On a scaled link both last this long, in which it carries the same part of the model as there.
SCALED_STEP_SECONDS = 0.025
PACKET_BYTES = 1500
QUEUED_PACKETS = 32


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Tensor], Tensor]
    windows: Callable[[], tuple[Tensor, Tensor]]  # For training, and for validation.
    batch: int  # Of one island.
    lr: float


@functools.cache
def _tokens() -> tuple[Tensor, Tensor]:
    import transformers

    files = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py"))[::8]
    text = re.sub(" {2,}", " ", "".join(file.read_text() for file in files))
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    windows = tokens.unfold(0, bytelm.CONTEXT, bytelm.CONTEXT)
    held_out = torch.arange(len(windows)) % (len(windows) // 128) == 0
    return windows[~held_out], windows[held_out]


def _pretrained() -> nn.Module:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    model.get_input_embeddings().requires_grad_(False)
    return nn.Module.eval(model)  # Without dropout.


TASKS = {
    "example": Task(
        bytelm.Transformer, lambda model, x: model(x), lambda: bytelm.read_windows(None), 16, 5e-3
    ),
    "pretrained": Task(_pretrained, lambda model, x: model(x, labels=x).loss, _tokens, 2, 1e-4),
}


@dataclass(frozen=True)
class Run:
    islands: int
    steps: int
    seed: int = 0
    task: str = "example"
    megabits: float = 0  # As for the large model. With 0, islands meet on loopback.
    half_speed: bool = False  # The last island.
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    loss: float
    seconds: float
    plan: str = ""


def _batch(run: Run, windows: Tensor, island: int, step: int) -> Tensor:
    generator = torch.Generator().manual_seed(hash((run.seed, island, step)) % 2**63)
    return windows[torch.randint(len(windows), (TASKS[run.task].batch,), generator=generator)]


def _train(
    run: Run,
    batch: Callable[[Tensor, int], Tensor],
    step_seconds: float = 0,
    on_islands: bool = False,
) -> Result:
    task = TASKS[run.task]
    training, validation = task.windows()
    torch.manual_seed(run.seed)
    model = task.model()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    scheduler = bytelm.warm_up_and_decay(optimizer, task.lr, run.steps)
    if on_islands:
        zeroband_ext.sync()
    began = time.monotonic()
    harness.before_rounds(lambda: harness.sleep_until(due))
    for step in range(run.steps):
        due = time.monotonic() + step_seconds
        task.loss(model, batch(training, step).long()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if on_islands and zeroband_ext.status().finished:
            break
    seconds = time.monotonic() - began
    with torch.no_grad():
        losses = [task.loss(model, each.long()) * len(each) for each in validation.split(32)]
    return Result(float(sum(losses)) / len(validation), seconds)


def _in_one_process(_: int, run: Run) -> Result:
    """It takes the gradient that data parallelism takes, on the same windows."""

    def batch(windows: Tensor, step: int) -> Tensor:
        parts = [_batch(run, windows, island, step) for island in range(run.islands)]
        if run.half_speed:
            parts[-1] = _batch(run, windows, run.islands - 1, step // 2).chunk(2)[step % 2]
        return torch.cat(parts)

    return _train(run, batch)


def _as_island(index: int, run: Run, coordinator: str) -> Result:
    plans = ["the first"]

    def read(record: logging.LogRecord) -> bool:
        plans.extend(re.findall("new plan: (.*?);", record.getMessage()))
        return record.levelno > logging.WARNING

    logging.getLogger("zeroband").addFilter(read)
    size = {"min_islands": run.islands, "total_steps": run.steps}
    harness.join(coordinator=coordinator, token=harness.TOKEN, **size, **run.settings)
    slowness = 2 if run.half_speed and index == run.islands - 1 else 1
    usual = SCALED_STEP_SECONDS if run.megabits else STEP_SECONDS
    seconds = usual * slowness if run.megabits or run.half_speed else 0
    result = _train(run, lambda windows, step: _batch(run, windows, index, step), seconds, True)
    return Result(result.loss, result.seconds, plans[-1])


def synchronous(run: Run) -> Result:
    result: Result = harness.on_each([None], _in_one_process, run)[0]
    return result


def on_islands(run: Run) -> Result:
    with contextlib.ExitStack() as stack:
        hosts: list[str | None] = [None] * run.islands
        coordinator = f"127.0.0.1:{harness.free_port()}"
        if run.megabits:
            internet = stack.enter_context(wan.Wan())
            values = sum(each.numel() for each in TASKS[run.task].model().parameters())
            megabits = run.megabits * values / LARGE_MODEL * STEP_SECONDS / SCALED_STEP_SECONDS
            for number in range(1, run.islands + 1):
                internet.link(number, megabits, round_trip=SCALED_STEP_SECONDS)
                internet.queue(number, max(0.1, QUEUED_PACKETS * PACKET_BYTES * 8e-6 / megabits))
                internet.limit_packets(number, PACKET_BYTES)
                hosts[number - 1] = internet.host(number)
            coordinator = f"{wan.address_of(1)}:29800"
        results: list[Result] = harness.on_each(hosts, _as_island, run, coordinator)
    if len({each.loss for each in results}) > 1:
        raise RuntimeError(f"the islands have different final models: {results}")
    return results[0]
