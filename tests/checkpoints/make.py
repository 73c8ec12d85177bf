"""Makes the checkpoints from which every later release must resume exactly.

Run it once for each new checkpoint format, with the release that writes that format:

    python tests/checkpoints/make.py tests/checkpoints/FORMAT

It uses only the public API, so it runs on any release that has the cases' settings. For each case,
two islands train a tiny model, save in the middle, and go on to the end. It then resumes from each
save, and fails unless that ends in the same way. It writes:

    CASE/torch/ISLAND    from torch.save
    CASE/dcp/ISLAND/     from Distributed Checkpoint
    CASE/final.json      each island's weights and counters at the end of the uninterrupted run

tests/test_checkpoint_formats.py resumes these through `resume`. The saved files depend on the
model, the data and the settings below, so add a case rather than change one.
"""

import contextlib
import json
import multiprocessing
import os
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import zeroband_ext

ISLANDS = ("a", "b")
METHODS = ("torch", "dcp")
SAVED_AT, LAST_STEP = 7, 14
OUTER = {"mode": "diloco", "outer_lr": 0.7, "outer_momentum": 0.9}
CASES = {
    # One step after the second round, which no round has shared yet.
    "diloco": {**OUTER, "codec": "fp32", "sync_every": 3},
    # The second fragment was sent at step 6, and its round ends at step 8.
    "diloco-in-flight": {**OUTER, "codec": "int8", "sync_every": 6, "fragments": 2, "overlap": 2},
    "ddp": {"mode": "ddp", "codec": "fp32"},
    # A round is in flight between any two steps.
    "dpu": {"mode": "dpu", "codec": "int8"},
    # Since format 4. It has a residual, and the outer rule's momentum depends on the run's step.
    "tuned": {"tune": "auto", "codec": "int2", "sync_every": 3, "fragments": 1, "overlap": 0},
}


def pattern(count, seed):
    """Values between -4 and 4, from integers alone."""
    return torch.tensor([((n + 1) * (seed + 3) ** 2 % 61 - 30) / 8 for n in range(count)])


class Model(nn.Module):
    """Its gradient is its distance from a target, which takes no sum and no matrix product."""

    def __init__(self, seed):
        super().__init__()
        self.matrix = nn.Parameter(pattern(12, seed).reshape(3, 4))
        self.vector = nn.Parameter(pattern(9, seed + 1))

    def forward(self, target):
        weights = torch.cat([self.matrix.flatten(), self.vector])
        return (weights * (weights.detach() - target)).sum()


class Script:
    def __init__(self, island, seed):
        self.island = island
        self.model = Model(seed)
        # Products with powers of two are exact, so CPUs with and without FMA agree to the bit.
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25, momentum=0.5)

    def train(self, first, last):
        for step in range(first, last):
            self.model(pattern(21, 2 * step + ISLANDS.index(self.island))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def finish(self):
        self.train(SAVED_AT, LAST_STEP)
        own = self._weights()
        zeroband_ext.sync()
        status = zeroband_ext.status()
        return {
            "round": status.round,
            "global_step": status.global_step,
            "before_sync": own,
            "after_sync": self._weights(),
        }

    def save(self, method, path):
        if method == "torch":
            model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
            torch.save({"model": model, "optimizer": optimizer}, path)
        else:
            model, optimizer = get_state_dict(self.model, self.optimizer)
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)

    def load(self, method, path):
        if method == "torch":
            saved = torch.load(path, weights_only=True)
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
        else:
            model, optimizer = get_state_dict(self.model, self.optimizer)
            dcp.load(saved := {"model": model, "optimizer": optimizer}, checkpoint_id=path)
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=saved["model"],
                optim_state_dict=saved["optimizer"],
            )

    def _weights(self):
        return torch.cat([each.detach().flatten() for each in self.model.parameters()]).tolist()


@contextlib.contextmanager
def run_of(case, island, coordinator):
    options = zeroband_ext.Options(
        coordinator=coordinator, island=island, min_islands=2, round_timeout=45, **CASES[case]
    )
    dist.init_process_group(
        "zeroband", store=dist.HashStore(), rank=0, world_size=1, pg_options=options
    )
    if options.tune:
        zeroband_ext.global_group()  # So that the islands take the same steps on any machine.
    try:
        yield
    finally:
        dist.destroy_process_group()


def train(island, coordinator, folder):
    """One island's uninterrupted run of the case that the folder is named for."""
    with run_of(folder.name, island, coordinator):
        script = Script(island, seed=0)
        script.train(0, SAVED_AT)
        for method in METHODS:
            (folder / method).mkdir(exist_ok=True)
            script.save(method, folder / method / island)
        return script.finish()


def resume(island, coordinator, folder, method):
    """Returns what `train` did, if the checkpoint is whole."""
    with run_of(folder.name, island, coordinator):
        script = Script(island, seed=9)
        script.load(method, folder / method / island)
        return script.finish()


def _on_each_island(processes, function, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    started = {
        island: process.submit(function, island, coordinator, *arguments)
        for island, process in processes.items()
    }
    return {island: each.result() for island, each in started.items()}


def main(destination):
    """Cases that the destination has already are left alone."""
    print(f"using {Path(zeroband_ext.__file__).parent}")
    destination.mkdir(parents=True, exist_ok=True)
    os.chdir(destination)  # Distributed Checkpoint records the path that it is given.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("ZEROBAND_LOG", "warning")
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {each: stack.enter_context(ProcessPoolExecutor(1, spawn)) for each in ISLANDS}
        for folder in map(Path, CASES):
            if (folder / "final.json").exists():
                continue
            folder.mkdir(exist_ok=True)
            final = _on_each_island(processes, train, folder)
            for method in METHODS:
                if _on_each_island(processes, resume, folder, method) != final:
                    sys.exit(f"{folder}/{method} does not resume exactly")
            (folder / "final.json").write_text(json.dumps(final) + "\n")
            print(f"made {destination / folder}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
