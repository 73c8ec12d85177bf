"""The start of islands with many tensors or many ranks.

Real ranks: from the first step to the second commit, beside an island of one rank, with all five
processes on this machine. Simulated ranks: rank 0's time to merge the layout, plus that of the
core to join, commit an empty round and tile, with every rank's channel in one process. CPU time and
the rise in peak memory are a rank's; for simulated ranks the memory includes that whole process.
"""

import multiprocessing.connection
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from benchmarks import harness, many_tensors, simulated_ranks
from benchmarks.harness import Row
from benchmarks.simulated_ranks import Shapes
from tests.support import native

LIMIT_BYTES = 4 << 30
LIMIT_CPU_SECONDS = 120
LIMIT_SECONDS = 900


class CrashError(Exception):
    pass


def _serve(pipe: Any, function: Callable[..., Any], args: Sequence[Any]) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_BYTES, LIMIT_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (LIMIT_CPU_SECONDS, LIMIT_CPU_SECONDS))
    try:
        pipe.send((True, function(*args)))
    except Exception as error:
        pipe.send((False, type(error).__name__))
    pipe.recv()  # Until it is killed, so that it does not take a store from the others.


def in_processes(*calls: Sequence[Any]) -> list[Any]:
    """Each call is a function and its arguments. They run at once, in bounded time and memory."""
    processes, results = {}, {}
    deadline = time.monotonic() + LIMIT_SECONDS
    try:
        for function, *args in calls:
            ours, theirs = harness.FORKS.Pipe()
            processes[ours] = harness.FORKS.Process(target=_serve, args=(theirs, function, args))
            processes[ours].start()
            theirs.close()
        while waiting := [pipe for pipe in processes if pipe not in results]:
            if not multiprocessing.connection.wait(waiting, deadline - time.monotonic()):
                raise CrashError(f"not done in {LIMIT_SECONDS} s")
            for pipe in (each for each in waiting if each.poll()):
                succeeded, results[pipe] = pipe.recv()
                if not succeeded:
                    raise CrashError(f"crashes: {results[pipe]}")
        return [results[pipe] for pipe in processes]
    except EOFError:
        raise CrashError(f"crashes, or needs over {LIMIT_CPU_SECONDS} s of CPU") from None
    finally:
        for process in processes.values():
            process.kill()
            process.join()


def _real_ranks(tensors: int) -> Row:
    coordinator, sharded, plain = f"127.0.0.1:{harness.free_port()}", *_two_ports()
    places = [*((sharded, rank, 4) for rank in range(4)), (plain, 0, 1)]
    calls = [(many_tensors.train, tensors, coordinator, *place) for place in places]
    costs = in_processes(*calls)
    return {key: max(each[key] for each in costs) for key in costs[0]}


def _two_ports() -> set[int]:
    ports: set[int] = set()
    while len(ports) < 2:
        ports.add(harness.free_port())
    return ports


def _simulated_ranks(shapes: Shapes, size: int) -> Row:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    [stored] = in_processes((simulated_ranks.post_other_ranks, store.port, shapes, size))
    [(merged, costs)] = in_processes((simulated_ranks.be_rank_zero, store.port, shapes, size))
    core = simulated_ranks.hold_first_round(native.program("large_island"), merged)
    return {
        **{key: costs[key] + core[key] for key in costs},
        "merge, s": costs["seconds"],
        "descriptions, MB": stored / 1e6,
        "layout, kB": core["view"] / 1e3,
    }


def measure() -> list[Row]:
    cases: dict[str, Callable[[], Row]] = {
        "32,000 tensors on 4 real ranks": lambda: _real_ranks(32_000),
        "723 on 1,024 simulated": lambda: _simulated_ranks(simulated_ranks.llama_70b(), 1024),
        "20,000 on 64 simulated": lambda: _simulated_ranks(simulated_ranks.experts(20_000), 64),
    }
    rows = []
    for name, case in cases.items():
        try:
            rows.append({"case": name, **case()})
        except CrashError as error:
            rows.append({"case": name, "seconds": str(error)})
    return rows
