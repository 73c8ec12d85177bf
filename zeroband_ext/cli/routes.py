"""The route between each pair of islands, from what both have told the coordinator."""

import itertools
from typing import Any

from zeroband_ext._session.network import is_loopback

Json = dict[str, Any]


def _between(first: Json, second: Json) -> Json:
    ends = [(first, second["view"]["id"]), (second, first["view"]["id"])]
    told = [(end["view"]["name"], end["routes"][id_]) for end, id_ in ends if id_ in end["routes"]]
    # An island that relays for its own ranks may know the relay by a loopback address.
    relays = [route["relay"] for _, route in told if route["relay"]]
    relays.sort(key=lambda relay: is_loopback(relay.rpartition(":")[0].strip("[]")))
    proxied = [name for name, route in told if route["proxied"]]
    if any(end["view"]["role"] == "idle" for end, _ in ends):
        kind = "unused"
    elif any(id_ in end["unreachable"] for end, id_ in ends):
        kind = "unreachable"
    else:
        kind = "relay" if relays else "proxy" if proxied else "direct"
    speeds = [
        speed for end, id_ in ends for speed in end["metrics"]["speeds"] if speed["island"] == id_
    ]

    def least(key: str) -> float:
        """Of the two directions, if either has been measured."""
        return float(min(filter(None, (speed[key] for speed in speeds)), default=0))

    return {
        "islands": [first["view"]["name"], second["view"]["name"]],
        "kind": kind,
        "relay": relays[0] if kind == "relay" else "",
        "proxied": proxied,
        "bytes_per_second": least("bytes_per_second"),
        "round_trip_seconds": least("round_trip"),
    }


def of_each_pair(islands: list[Json]) -> list[Json]:
    """`islands` are those of a `RunStatus`."""
    indexed = [
        {**each, "routes": {route["island"]: route for route in each["routes"]}}
        for each in sorted(islands, key=lambda each: each["view"]["name"])
    ]
    return [_between(*pair) for pair in itertools.combinations(indexed, 2)]


def describe(route: Json) -> str:
    ways = [f"the HTTP proxy of {name}" for name in route["proxied"]]
    ways += [f"the relay at {route['relay']}"] if route["relay"] else []
    how = {
        "direct": "direct",
        "unused": "no link yet",
        "unreachable": "no route, direct or through a relay",
    }.get(route["kind"], f"through {' and '.join(ways)}")
    return f"{' and '.join(route['islands'])}: {how}"


def rate_text(bytes_per_second: float) -> str:
    megabits = bytes_per_second * 8 / 1e6
    return f"{megabits:.{0 if megabits >= 10 else 1}f} Mbit/s"


def describe_with_speed(route: Json) -> str:
    rate, round_trip = route["bytes_per_second"], route["round_trip_seconds"]
    measured = [rate_text(rate)] if rate else []
    measured += [f"{round_trip * 1e3:.0f} ms round trip"] if round_trip else []
    return ", ".join([describe(route), *measured])
