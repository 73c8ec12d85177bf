"""A survey in Prometheus's format."""

import math
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from zeroband_ext.cli.survey import Json

# Each is by its name, with its field in the survey and its meaning. A counter ends in _total.
OF_THE_RUN = {
    "round": ("round", "Committed rounds"),
    "global_step": ("global_step", "Steps behind the run's state"),
    "rounds_total": ("round", "Committed rounds"),
    "steps_total": ("global_step", "Steps behind the run's state"),
    "agreement_ratio": ("agreement", "Of the islands' latest updates: 1 if equal, 0 if unrelated"),
    "shared_values": ("shared_values", "Values that rounds carry"),
    "model_values": ("model_values", "Values of the model, with the frozen ones"),
}
OF_THE_PLAN = {
    "plan_period_steps": ("sync_every", "H, unless it is a time"),
    "plan_fragments": ("fragments", "Rounds in a period"),
    "plan_overlap_steps": ("overlap", "Steps that are taken while a round is in flight"),
    "plan_outer_lr": ("outer_lr", "Rate of the latest outer step"),
    "plan_outer_momentum": ("outer_momentum", "Momentum of the latest outer step"),
}
OF_EACH_ISLAND = {
    "island_ranks": ("ranks", "Ranks in the island"),
    "island_pseudo_gradient_norm": ("pseudo_gradient_norm", "Norm of its latest pseudo-gradient"),
    "island_link_bytes_per_second": ("link_bytes_per_second", "Its uplink; 0 until measured"),
    "island_round_seconds": ("round_seconds", "Duration of its latest round"),
    "island_step_seconds": ("step_seconds", "Duration of its recent steps, without waits"),
    "island_optimizer_steps_total": ("steps", "Its optimizer steps"),
    "island_sent_bytes_total": ("bytes_sent", "Bytes that it has sent to other islands"),
    "island_waiting_seconds_total": ("seconds_waiting", "Time that it has waited in rounds"),
    "island_running_seconds_total": ("seconds_running", "Time since it joined"),
    "island_steps": ("steps", "As zeroband_island_optimizer_steps_total"),
    "island_bytes_sent": ("bytes_sent", "As zeroband_island_sent_bytes_total"),
    "island_seconds_waiting": ("seconds_waiting", "As zeroband_island_waiting_seconds_total"),
    "island_seconds_running": ("seconds_running", "As zeroband_island_running_seconds_total"),
}
OF_EACH_ROUTE = {
    "route_bytes_per_second": ("bytes_per_second", "Of its slower direction; 0 until measured"),
    "route_round_trip_seconds": ("round_trip_seconds", "0 until measured"),
}

Labels = Mapping[str, str]


def _family(name: str, meaning: str, samples: Iterable[tuple[Labels, object]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"zeroband_{name}", meaning)
    for labels, value in samples:
        if isinstance(value, int | float):
            family.add_sample(f"zeroband_{name}", dict(labels), float(value))
    return family


def _families(survey: Json) -> Iterator[Metric]:
    run = {"run": survey["run"]}
    islands = [({**run, "island": each["name"]}, each) for each in survey["islands"]]
    routes = [
        ({**run, "island": each["islands"][0], "peer": each["islands"][1]}, each)
        for each in survey["routes"]
    ]
    for table, subjects in (
        (OF_THE_RUN, [(run, survey)]),
        (OF_THE_PLAN, [(run, survey["plan"])]),
        (OF_EACH_ISLAND, islands),
        (OF_EACH_ROUTE, routes),
    ):
        for name, (field, meaning) in table.items():
            yield _family(name, meaning, ((labels, each.get(field)) for labels, each in subjects))
    yield _family("islands", "Live islands", [(run, len(islands))])
    states = (({**labels, "state": each["state"]}, 1) for labels, each in islands)
    yield _family("island_state", "1 for what the island is doing", states)
    kinds = (({**labels, "kind": each["kind"]}, 1) for labels, each in routes)
    yield _family("route_kind", "1 for the way between two islands", kinds)
    yield _family(
        "limit", "1 for what limits the run", [({**run, "kind": survey["limit"]["kind"]}, 1)]
    )
    reported = (
        ({**labels, "name": name}, math.nan if value is None else value)
        for labels, each in islands
        for name, value in each["reported"].items()
    )
    yield _family("island_reported", "The latest that its script has reported, by name", reported)


class _Survey(Collector):
    def __init__(self, survey: Json | None) -> None:
        self._survey = survey

    def collect(self) -> Iterator[Metric]:
        yield _family("up", "Whether the run answered", [({}, self._survey is not None)])
        if self._survey is not None:
            yield from _families(self._survey)


def exposition(survey: Json | None) -> bytes:
    return generate_latest(_Survey(survey))
