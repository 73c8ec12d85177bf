"""Asks a run about itself. The answer is the document that `zeroband status --json` prints."""

import json
from typing import Any

from zeroband_ext import _core
from zeroband_ext._config import settings as _settings
from zeroband_ext._config import values
from zeroband_ext._options import Options
from zeroband_ext._session import network
from zeroband_ext._training.policy import describe_plan
from zeroband_ext.cli import limits, routes

ANSWER_SECONDS = 5

Json = dict[str, Any]


class Surveyor:
    def __init__(self, address: str | None, run: str = "") -> None:
        if address and address.strip():
            try:
                values.addresses(address.strip())
            except ValueError as error:
                raise ValueError(f"ADDRESS is {address!r}; it accepts {error}") from None
        self.settings = _settings.resolve(Options(coordinator=address))
        if not self.settings.coordinator:
            raise ValueError("give the run's ADDRESS, or set ZEROBAND_COORDINATOR")
        self.access = network.access(self.settings)
        self._given = [str(seed) for seed in self.settings.coordinator]
        self._learnt: list[str] = []
        self._run = run or _settings.from_environment("run") or ""

    @property
    def addresses(self) -> list[str]:
        """The one that answered last comes first."""
        return list(dict.fromkeys([*self._learnt[:1], *self._given, *self._learnt]))

    def request(self, **fields: Any) -> Json:
        """Takes a `StatusRequest` of csrc/protocol/status.h, and gives a `RunStatus`.

        Raises ConnectionError. It follows the run to other islands when an address dies.
        """
        errors, request = [], json.dumps({"run": self._run, **fields})
        for address in self.addresses:
            try:
                raw: Json = json.loads(
                    _core.request_status(address, request, self.access, ANSWER_SECONDS)
                )
            except _core.PeerError as error:
                errors.append(str(error))
                continue
            own = (each["view"]["addresses"][0] for each in raw["islands"])
            self._learnt = [address, *filter(None, own)]
            return raw
        raise ConnectionError("; ".join(errors[:3]))

    def ask(self) -> Json:
        return _present(self.request(with_history=True))


def settings_in(raw: Json) -> dict[str, str]:
    return {each["name"]: each["value"] for each in raw["settings"]}


def _plan(raw: Json) -> Json:
    mode = settings_in(raw).get("ZEROBAND_MODE", "diloco")
    return describe_plan(mode, raw["policy"], raw["state"]) if raw["policy"] else {}


def _history(raw: Json) -> Json:
    history: Json = {}
    for series in raw["history"]:
        points = [[point["step"], point["value"]] for point in series["points"]]
        history.setdefault(series["name"], {})[series["island"]] = points
    return history


def _present(raw: Json) -> Json:
    in_force = [each for each in raw["orders"] if each["standing"] == "in_force"]
    survey = {
        "run": raw["run"],
        "coordinator": raw["coordinator"],
        "round": raw["state"]["round"],
        "global_step": raw["state"]["step"],
        "waiting_for": raw["waiting"],
        "settings": settings_in(raw),
        "islands": sorted(map(_island, raw["islands"]), key=lambda island: island["name"]),
        "routes": routes.of_each_pair(raw["islands"]),
        "events": [{"seconds_ago": each["seconds_ago"], **each["event"]} for each in raw["events"]],
        "plan": _plan(raw),
        "finished": raw["state"]["end"] != 0,
        "stopping": any(each["kind"] == "stop" for each in in_force),
        "evicted": sorted(each["island"] for each in in_force if each["kind"] == "evict"),
        "agreement": raw["agreement"],
        "shared_values": raw["shared_values"],
        "model_values": raw["shared_values"] + raw["frozen_values"],
        "history": _history(raw),
    }
    return {**survey, "limit": limits.limit_of(survey)}


def _island(raw: Json) -> Json:
    island, metrics = raw["view"], raw["metrics"]
    return {
        "name": island["name"],
        "index": island["index"],
        "address": island["addresses"][0],
        "ranks": len(island["addresses"]),
        "state": raw["activity"],
        "waiting_for": island["blocked"]["text"],
        "steps": metrics["steps"],
        "pseudo_gradient_norm": metrics["norm"],
        "link_bytes_per_second": metrics["bytes_per_second"],
        "bytes_sent": metrics["bytes_sent"],
        "round_seconds": metrics["round_seconds"],
        "seconds_waiting": metrics["seconds_waiting"],
        "seconds_running": metrics["seconds_running"],
        "step_seconds": metrics["step_seconds"],
        "waiting_share": metrics["waiting_share"],
        "reported": {each["name"]: each["value"] for each in metrics["numbers"]},
    }
