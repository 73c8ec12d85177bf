"""All-reduce of float32: zeroband, Gloo and a bare exchange of the same bytes.

Between real hosts with synchronised clocks, run this on each, with one ZEROBAND_TOKEN:

    python -m benchmarks.all_reduce --index 0 a.example.org b.example.org
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

import zeroband_ext
from benchmarks import harness, wan
from benchmarks.bare import BareExchange
from benchmarks.harness import Row

PORT = 29800  # The coordinator's. The store and the bare exchange take the next ones.
ROUND_TRIP = 0.1


class Turns(NamedTuple):
    warm_ups: int = 3
    timed: int = 7


FEW_TURNS = Turns(1, 3)


class Case(NamedTuple):
    name: str
    megabits: Sequence[int]
    mebibytes: int
    loss: float = 0
    codecs: Sequence[str] = ("fp32",)
    gloo: Turns = FEW_TURNS


CASES = [
    Case("2 islands, 1 Gbit/s", [1000] * 2, 128, codecs=("fp32", "int8", "int4")),
    Case("2 islands, 1 Gbit/s, 0.01% loss", [1000] * 2, 128, loss=1e-4),
    # Gloo takes a minute here, so it runs once.
    Case("2 islands, 1 Gbit/s", [1000] * 2, 1024, gloo=Turns(0, 1)),
    Case("4 islands, 500 Mbit/s", [500] * 4, 64),
    Case("3 islands at 500 Mbit/s, 1 at 100", [500, 500, 500, 100], 64),
]


def _island(
    index: int, hosts: Sequence[str], mebibytes: int, codecs: Sequence[str], gloo_turns: Turns
) -> Row:
    remote = hosts[0] != "127.0.0.1"
    secret = {"token": os.environ.get("ZEROBAND_TOKEN", harness.TOKEN)} if remote else {}
    harness.join(coordinator=f"{hosts[0]}:{PORT}", min_islands=len(hosts), log="error", **secret)
    zeroband_ext.global_group()
    store = dist.TCPStore(hosts[0], PORT + 1, len(hosts), index == 0)
    gloo = dist.ProcessGroupGloo(store, index, len(hosts))
    tensor = torch.randn(mebibytes << 18)

    def latest(value: float) -> float:
        box = torch.tensor([value], dtype=torch.float64)
        gloo.allreduce(box, dist.ReduceOp.MAX).wait()
        return box.item()

    def seconds(work: Callable[[], object]) -> float:
        start = latest(time.time()) + (1 if remote else 0.05)
        time.sleep(max(0, start - time.time()))
        work()
        return latest(time.time() - start)

    works: dict[str, tuple[Callable[[], object], Turns]] = {}
    for codec in codecs:
        reduce = partial(dist.all_reduce, tensor, group=zeroband_ext.global_group(codec))
        works["zeroband" if codec == "fp32" else codec] = reduce, Turns()
    works["Gloo"] = (lambda: gloo.allreduce(tensor).wait()), gloo_turns
    bare = BareExchange(index, hosts, PORT + 2, remote, lambda: latest(0))
    works["bare"] = partial(bare.all_reduce, tensor.nbytes), Turns()

    # In turns, so that all meet the same disturbances.
    times: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(-Turns().warm_ups, Turns().timed):
        for name, (work, turns) in works.items():
            if -turns.warm_ups <= turn < 0:
                seconds(work)
            elif 0 <= turn < turns.timed:
                times[name].append(seconds(work))
    return {name: statistics.median(each) for name, each in times.items()}


def _emulated(case: Case) -> Row:
    numbers = range(1, len(case.megabits) + 1)
    with wan.Wan() as internet:
        for number, megabits in zip(numbers, case.megabits, strict=True):
            internet.link(number, megabits, ROUND_TRIP, case.loss)
        hosts = [*map(wan.address_of, numbers)]
        arguments = hosts, case.mebibytes, case.codecs, case.gloo
        times = harness.on_each([*map(internet.host, numbers)], _island, *arguments)[0]
    copies = 2 * (len(hosts) - 1) / len(hosts)
    limit = copies * (case.mebibytes << 23) / (min(case.megabits) * 1e6)
    name = f"{case.name}, {case.mebibytes} MiB"
    return {"case": name, "limit": limit, **times, "of the limit": times["zeroband"] / limit}


def measure_wan() -> list[Row]:
    """All-reduce over emulated links with a 100 ms round trip, in seconds."""
    return [_emulated(case) for case in CASES]


def measure_loopback() -> list[Row]:
    """All-reduce of 256 MiB on loopback, in seconds."""
    rows = []
    for count in (2, 4):
        arguments = ["127.0.0.1"] * count, 256, ["fp32"], Turns()
        times = harness.on_each([None] * count, _island, *arguments)[0]
        rows.append({"processes": count, **times, "of Gloo's": times["zeroband"] / times["Gloo"]})
    return rows


def _interface_towards(host: str) -> str:
    # Not at the top, since an older commit, as a baseline, lacks it.
    from zeroband_ext._session.network import own_host_towards

    own = own_host_towards(host)
    for name, found in psutil.net_if_addrs().items():
        if any(each.address == own for each in found):
            return name
    raise SystemExit(f"no interface of this machine leads to {host}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("hosts", nargs="+")
    parser.add_argument("--index", type=int, required=True, help="this host's, from 0")
    parser.add_argument("--mebibytes", type=int, default=128)
    given = parser.parse_args()
    if not os.environ.get("ZEROBAND_TOKEN"):
        parser.error("set ZEROBAND_TOKEN to the same secret on each host")
    # Gloo would use the address of this machine's name, which is often loopback.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_towards(given.hosts[given.index - 1]))
    codecs = ["fp32", "int8", "int4"]
    row = _island(given.index, given.hosts, given.mebibytes, codecs, FEW_TURNS)
    print(harness.table([row]))
