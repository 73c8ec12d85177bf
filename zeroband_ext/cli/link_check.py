"""The doctor's check of the links to other sites."""

import socket
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from zeroband_ext import _core
from zeroband_ext._config.log import size_text
from zeroband_ext._config.values import host_and_port
from zeroband_ext._session.session import Json, Session
from zeroband_ext.cli import advice, routes
from zeroband_ext.cli.findings import FAIL, NOTE, OK, Finding
from zeroband_ext.cli.survey import Surveyor

DIAL_SECONDS = 3
LONG_ENOUGH_SECONDS = 2
SIZES = [1 << 18 << 2 * step for step in range(6)]
HOW_TO_OPEN = (
    "To let them, set ZEROBAND_PORT and open that TCP port and the next ones, one for each rank; "
    "behind NAT, also set ZEROBAND_ADVERTISE to the public host:port"
)


def _round_trip_to(island: Json) -> float | str:
    """Seconds, or why there is no answer."""
    if not island["addresses"][0]:
        return "it dials out only"
    times = []
    try:
        for _ in range(3):
            began = time.monotonic()
            socket.create_connection(host_and_port(island["addresses"][0]), DIAL_SECONDS).close()
            times.append(time.monotonic() - began)
    except OSError as error:
        return error.strerror or "no answer"
    return min(times)


def _mean(session: Session, seconds: float) -> float:
    """Sites must agree on when to stop measuring, or their next calls would differ."""
    box = _core.Buffer(8)
    struct.pack_into("d", memoryview(box), 0, seconds)
    sites = len(session.sum("the doctor's time", box))
    return float(struct.unpack("d", memoryview(box))[0]) / sites


def _measure(session: Session, sites: int) -> tuple[int, float] | None:
    """Bytes and seconds of the largest all-reduce that every site took part in."""
    best = None
    for size in [0, *SIZES]:
        began = time.monotonic()
        outcome = session.wait(session.core.sum_bytes(size))
        seconds = time.monotonic() - began
        if len(outcome["contributors"]) < sites:
            break
        if size:
            best = size, seconds
            if _mean(session, seconds) > LONG_ENOUGH_SECONDS:
                break
    return best


def _routes(session: Session) -> list[Finding]:
    """As the coordinator knows them, once an all-reduce has used the links."""
    settings = session.settings
    try:
        survey = Surveyor(",".join(map(str, settings.coordinator)), settings.run).ask()
    except ConnectionError as error:
        return [(NOTE, f"the routes between the sites are not known: {error}")]
    return [
        (OK if route["kind"] == "direct" else NOTE, f"between {routes.describe(route)}")
        for route in survey["routes"]
    ]


def check(session: Session, parameters: float, step_seconds: float) -> Iterator[Finding]:
    session.core.prepare_for_calls()
    session.wait_for_view(started=True)
    others = [island for island in session.islands() if island["id"] != session.id]
    security = "with the same token" if session.settings.token else "without TLS"
    yield OK, f"met {len(others)} other sites, {security}"
    with ThreadPoolExecutor() as pool:
        trips = list(pool.map(_round_trip_to, others))
    for island, trip in zip(others, trips, strict=True):
        site = f"{island['name']} at {island['addresses'][0] or 'no address'}"
        if isinstance(trip, float):
            yield OK, f"this site reaches {site}: round trip {trip * 1000:.1f} ms"
        else:
            yield NOTE, f"this site cannot dial {site} directly ({trip})"
    sites = len(others) + 1
    measured = _measure(session, sites)
    found = _routes(session)
    if measured is not None:
        session.wait(session.core.sum_bytes(0))  # No site leaves before all have asked.
    yield from found
    if any(island["accepts"] for island in session.islands() if island["id"] == session.id):
        yield OK, f"other sites reach this one at {session.address}"
    else:
        address = session.address or "any address"
        yield NOTE, f"no site has reached this one at {address}. {HOW_TO_OPEN}"
    if measured is None:
        yield FAIL, "not every site could take part in an all-reduce: all must reach one address"
        return
    round_trip = max((trip for trip in trips if isinstance(trip, float)), default=0.1)
    size, seconds = measured
    rate = size / max(seconds - 2 * round_trip, seconds / 2)
    wire = rate * 2 * (sites - 1) / sites
    took = f"an all-reduce of {size_text(size)} took {seconds:.2f} s"
    yield OK, f"{took}: {wire * 8 / 1e6:.0f} Mbit/s each way"
    best = advice.advise(parameters, step_seconds, wire or rate, round_trip, sites)
    advised = (
        f"for {parameters / 1e6:,.0f} M parameters and {step_seconds:g} s a step, sharing the "
        f"model takes {best.round_seconds:.1f} s. Set nothing, and the run will choose about "
        f"SYNC_EVERY={best.sync_every} CODEC={best.codec} FRAGMENTS={best.fragments} "
        f"OVERLAP={best.overlap}"
    )
    yield OK, advised
