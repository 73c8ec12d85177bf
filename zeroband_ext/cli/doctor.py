"""`zeroband doctor`: checks the install, and the links to other sites that run it too."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from zeroband_ext import __version__, _log, _settings, _values
from zeroband_ext._island import Island, Json, RunError
from zeroband_ext._log import printable
from zeroband_ext._options import Options
from zeroband_ext._ranks import Ranks
from zeroband_ext._settings import Settings
from zeroband_ext.cli import advice

SUPPORTED_TORCH = ((2, 11), (2, 14))
RUN_NAME = "zeroband doctor"
DIAL_SECONDS = 3
LONG_ENOUGH_SECONDS = 2
SIZES = [1 << 18 << 2 * step for step in range(6)]

Finding = tuple[str, str]
OK, NOTE, FAIL = "ok", "note", "FAIL"


def _check_install() -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    from zeroband_ext import _torch_layer

    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    known = SUPPORTED_TORCH[0] <= version <= SUPPORTED_TORCH[1]
    caveat = "" if known else "; zeroband supports 2.11 to 2.14"
    yield OK if known else FAIL, f"zeroband {__version__} with torch {torch.__version__}{caveat}"
    entry_points = importlib.metadata.entry_points(group="torch.backends", name="zeroband")
    if not entry_points or "zeroband" not in dist.Backend.backend_list:
        yield FAIL, "torch does not load the backend: run `pip install .` in the project's folder"
        return
    try:
        _torch_layer.group_module()
        weights, anchor, momentum, update = torch.zeros(4, 1)
        torch.ops.zeroband.outer_step_(weights, anchor, momentum, update + 1, 0.5, 0)
    except (RuntimeError, ImportError, OSError) as error:
        yield FAIL, str(error)
        return
    yield OK if weights.item() == -0.5 else FAIL, "the C++ layer for this torch is built, and ran"
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    yield OK, f"inside an island: {f'NCCL on {gpus} GPUs, and ' if gpus else ''}Gloo"
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        yield OK, "TCP may use BBR"
    except OSError:
        yield (
            NOTE,
            (
                "TCP may not use BBR, which is faster on long links: `modprobe tcp_bbr`, and add bbr "
                "to the sysctl net.ipv4.tcp_allowed_congestion_control"
            ),
        )


def _round_trip_to(place: Json) -> float | str:
    """Seconds, or why there is no answer."""
    if not place["addresses"][0]:
        return "it dials out only"
    times = []
    try:
        for _ in range(3):
            began = time.monotonic()
            socket.create_connection(
                _values.host_and_port(place["addresses"][0]), DIAL_SECONDS
            ).close()
            times.append(time.monotonic() - began)
    except OSError as error:
        return error.strerror or "no answer"
    return min(times)


def _measure(island: Island, sites: int) -> tuple[int, float] | None:
    """Bytes and seconds of the largest all-reduce that every site took part in."""
    best = None
    for size in [0, *SIZES]:
        began = time.monotonic()
        outcome = island.wait(island.core.sum_bytes(size))
        seconds = time.monotonic() - began
        if len(outcome["contributors"]) < sites:
            break
        if size:
            best = size, seconds
            if seconds > LONG_ENOUGH_SECONDS:
                break
    return best


def _check_links(island: Island, parameters: float, step_seconds: float) -> Iterator[Finding]:
    island.core.prepare_for_calls()
    island.wait_for_view(started=True)
    others = [place for place in island.places() if place["id"] != island.id]
    yield (
        OK,
        f"met {len(others)} other sites, {'with the same token' if island.settings.token else 'without TLS'}",
    )
    with ThreadPoolExecutor() as pool:
        trips = list(pool.map(_round_trip_to, others))
    for place, trip in zip(others, trips, strict=True):
        site = f"{place['name']} at {place['addresses'][0] or 'no address'}"
        if isinstance(trip, float):
            yield OK, f"this site reaches {site}: round trip {trip * 1000:.1f} ms"
        else:
            yield NOTE, f"this site cannot dial {site} ({trip}), so that site must dial this one"
    sites = len(others) + 1
    measured = _measure(island, sites)
    view = island.bulletin()["view"]
    if any(place["accepts"] for place in view["places"] if place["id"] == island.id):
        yield OK, f"other sites reach this one at {island.address}"
    else:
        yield (
            NOTE,
            (
                f"no site has reached this one at {island.address or 'any address'}. To let them, set "
                "ZEROBAND_PORT and open that TCP port and the next ones, one for each rank; behind "
                "NAT, also set ZEROBAND_ADVERTISE to the public host:port"
            ),
        )
    if measured is None:
        yield FAIL, "not every site could take part in an all-reduce: one must accept all others"
        return
    round_trip = max((trip for trip in trips if isinstance(trip, float)), default=0.1)
    size, seconds = measured
    rate = size / max(seconds - 2 * round_trip, seconds / 2)
    wire = rate * 2 * (sites - 1) / sites * 8 / 1e6
    yield (
        OK,
        f"an all-reduce of {_log.size_text(size)} took {seconds:.2f} s: {wire:.0f} Mbit/s each way",
    )
    best = advice.advise(parameters, step_seconds, rate, round_trip)
    yield (
        OK,
        (
            f"for {parameters / 1e6:,.0f} M parameters and {step_seconds:g} s a step, sharing the model "
            f"takes {best.round_seconds:.1f} s. Set ZEROBAND_SYNC_EVERY={best.sync_every} "
            f"ZEROBAND_CODEC={best.codec} ZEROBAND_FRAGMENTS={best.fragments} "
            f"ZEROBAND_OVERLAP={best.overlap}"
        ),
    )


def _check_sites(settings: Settings, parameters: float, step_seconds: float) -> Iterator[Finding]:
    _log.configure(settings.log, 0)
    try:
        with contextlib.closing(Island(settings, Ranks(None, 0, 1, 0))) as island:
            yield from _check_links(island, parameters, step_seconds)
    except (RunError, ValueError, OSError) as error:
        problem = str(error).removeprefix("zeroband: ").replace("ZEROBAND_ROUND_TIMEOUT", "--wait")
        if "serves the run" in problem:
            yield NOTE, "the address and token are right, but a run is there: see `zeroband status`"
        elif "gave up" in problem:
            ports = ", ".join(map(str, settings.coordinator))
            yield FAIL, f"{problem}. Run the doctor at every site at once, and open {ports} for TCP"
        else:
            yield FAIL, problem


def _seconds(flag: str, text: str) -> float:
    try:
        return _values.seconds(text.strip())
    except ValueError as error:
        raise ValueError(f"{flag} is {text!r}; it accepts {error}") from None


def main(arguments: argparse.Namespace) -> int:
    given = _settings.resolve(Options(coordinator=arguments.address, min_islands=arguments.sites))
    # Only what concerns the network: sites may not have agreed on the rest yet.
    network = (
        "coordinator",
        "token",
        "insecure",
        "island",
        "min_islands",
        "port",
        "advertise",
        "log",
    )
    settings = dataclasses.replace(
        Settings(run=RUN_NAME, round_timeout=_seconds("--wait", arguments.wait)),
        **{name: getattr(given, name) for name in network},
    )
    model = advice.count_of(arguments.parameters), _seconds("--step-time", arguments.step_time)
    hint = [(NOTE, "to check links, set ZEROBAND_COORDINATOR and run this at each site at once")]
    failed = False
    for findings in (
        _check_install(),
        _check_sites(settings, *model) if given.coordinator else hint,
    ):
        for verdict, text in findings:
            print(verdict.ljust(5) + "\n".join(map(printable, text.splitlines())), flush=True)
            failed = failed or verdict == FAIL
    return int(failed)
