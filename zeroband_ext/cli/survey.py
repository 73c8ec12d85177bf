"""Asks a run about itself. The answer is the document that `zeroband status --json` prints."""

import json
from typing import Any

from zeroband_ext import _core
from zeroband_ext._config import settings as _settings
from zeroband_ext._options import Options
from zeroband_ext._session import network
from zeroband_ext.cli import routes

ANSWER_SECONDS = 5

Json = dict[str, Any]


class Surveyor:
    def __init__(self, address: str | None, run: str = "") -> None:
        settings = _settings.resolve(Options(coordinator=address))
        if not settings.coordinator:
            raise ValueError("give the run's ADDRESS, or set ZEROBAND_COORDINATOR")
        self._given = [str(seed) for seed in settings.coordinator]
        self._learnt: list[str] = []
        self._run = run or _settings.from_environment("run") or ""
        self._access = network.access(settings)

    def ask(self) -> Json:
        """Raises ConnectionError. It follows the run to other islands when an address dies."""
        errors = []
        for address in dict.fromkeys([*self._learnt[:1], *self._given, *self._learnt]):
            try:
                raw = json.loads(
                    _core.request_status(address, self._run, self._access, ANSWER_SECONDS)
                )
            except _core.PeerError as error:
                errors.append(str(error))
                continue
            survey = _present(raw)
            self._learnt = [address, *filter(None, (each["address"] for each in survey["islands"]))]
            return survey
        raise ConnectionError("; ".join(errors[:3]))


def _present(raw: Json) -> Json:
    return {
        "run": raw["run"],
        "coordinator": raw["coordinator"],
        "round": raw["state"]["round"],
        "global_step": raw["state"]["step"],
        "waiting_for": raw["waiting"],
        "settings": {each["name"]: each["value"] for each in raw["settings"]},
        "islands": sorted(map(_island, raw["islands"]), key=lambda island: island["name"]),
        "routes": routes.of_each_pair(raw["islands"]),
        "events": [{"seconds_ago": each["seconds_ago"], **each["event"]} for each in raw["events"]],
    }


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
    }
