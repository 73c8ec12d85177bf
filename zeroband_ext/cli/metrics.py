"""A survey in Prometheus's format. It needs the `prometheus` extra."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from zeroband_ext.cli.survey import Json

OF_THE_RUN = {"round": "Committed rounds", "global_step": "Steps behind the run's state"}
OF_EACH_ISLAND = {
    "ranks": "Ranks in the island",
    "steps": "The island's optimizer steps at its latest round",
    "pseudo_gradient_norm": "Norm of its latest pseudo-gradient",
    "link_bytes_per_second": "Its measured uplink; 0 until a round has filled it",
    "bytes_sent": "Bytes that it has sent to other islands",
    "round_seconds": "Duration of its latest round",
    "seconds_waiting": "Time that it has waited in rounds",
    "seconds_running": "Time since it joined",
}


def exposition(survey: Json | None) -> bytes:
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"zeroband_{name}", meaning, labels, registry=registry)

    gauge("up", "Whether the run answered").set(survey is not None)
    if survey is not None:
        run, islands = survey["run"], survey["islands"]
        gauge("islands", "Live islands", "run").labels(run).set(len(islands))
        for name, meaning in OF_THE_RUN.items():
            gauge(name, meaning, "run").labels(run).set(survey[name])
        for name, meaning in OF_EACH_ISLAND.items():
            family = gauge(f"island_{name}", meaning, "run", "island")
            for island in islands:
                family.labels(run, island["name"]).set(island[name])
        states = gauge("island_state", "1 for what the island is doing", "run", "island", "state")
        for island in islands:
            states.labels(run, island["name"], island["state"]).set(1)
    return generate_latest(registry)
