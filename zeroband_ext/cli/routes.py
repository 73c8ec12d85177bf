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
    return {
        "islands": [first["view"]["name"], second["view"]["name"]],
        "kind": kind,
        "relay": relays[0] if kind == "relay" else "",
        "proxied": proxied,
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
