"""Decides, for the whole island, whether loaded outer state is to be used."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroband_ext._config.log import log, printable
from zeroband_ext._model.local_parameters import LocalParameter, has_memory
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._training import record, staging
from zeroband_ext._training.record import DamageError, Entry, Record, StaleError


class Verdict(NamedTuple):
    record: Record | None = None  # To go on from. With damage, it only tells of the work done.
    entries: Mapping[Tensor, Entry] = MappingProxyType({})  # To make the state from.
    whole: bool = False  # Every parameter has state under the record.
    other_weights: bool = False  # That counts only if the state turns out to be undamaged.
    damage: str = ""

    @property
    def usable(self) -> bool:
        return self.record is not None and not self.damage

    def is_of_another_run(self, run: str) -> bool:
        return getattr(self.record, "run", 0) not in (0, record.run_number(run))

    def after_checksums(self, damage: str) -> "Verdict":
        if damage:
            return _damaged(self.record, damage)
        if self.other_weights:
            return _discard("the model has other weights than it was saved with")
        return self


def _has_other_weights(local_parameter: LocalParameter, entry: Entry, saved: Record) -> bool:
    seal = int(entry[record.HEADER][record.SEAL_POSITION])
    if seal and (own := record.seal_of(local_parameter)):
        return seal not in (own, record.seal_of(local_parameter, local_parameter.parameter.dtype))
    if record.ANCHOR in entry and min(saved.sent_at) == saved.steps and not saved.flying:
        # Just after a round the weights are the anchor, as far as their dtype can hold it.
        anchor = record.local_array(entry, record.ANCHOR, local_parameter)
        for shard in local_parameter.shards:
            weights = staging.on_host(local_parameter.local(), shard).float()
            if not torch.allclose(weights, staging.values_of(anchor, shard), 2**-7, 1e-6):
                return True
    return False


def _has_lost_weights(local_parameter: LocalParameter, entry: Entry) -> bool:
    """No script means to load NaN. It shows damage even in a shard, which has no checksum."""
    if not (has_memory(own := local_parameter.own()) and own.isnan().any()):
        return False
    # Weights that were saved like this go back to their anchor at the first round.
    seal = int(entry[record.HEADER][record.SEAL_POSITION]) if record.ANCHOR in entry else 0
    return not seal or seal != record.seal_of(local_parameter)


def _inspect(
    local_parameters: Sequence[LocalParameter],
    saved: Mapping[Tensor, Entry],
    mode: str,
    check_weights: bool,
    loaded: bool,
) -> dict[str, Any]:
    found: set[Record] = set()
    whole, other_weights, damage = True, False, ""
    for local_parameter in local_parameters:
        entry = saved.get(local_parameter.parameter, {})
        try:
            header = record.decode(entry[record.HEADER]) if entry else None
        except DamageError as error:
            damage = str(error)
            continue
        has_loaded = check_weights and local_parameter.shards and (loaded or header is not None)
        if has_loaded and _has_lost_weights(local_parameter, entry if header else {}):
            damage = f"the weights of {local_parameter.name} hold NaN"
        if header is None:
            whole = whole and not local_parameter.shards
            continue
        if header.mode != record.MODES.index(mode):
            raise StaleError("it was saved under another ZEROBAND_MODE")
        if mode == "diloco" and not {record.ANCHOR, record.MOMENTUM} <= entry.keys():
            raise StaleError(f"the anchor or momentum of {local_parameter.name} is missing")
        if local_parameter.shards:
            for key in entry.keys() - {record.HEADER}:
                record.local_array(entry, key, local_parameter)
            if check_weights and not other_weights:
                other_weights = _has_other_weights(local_parameter, entry, header)
        found.add(header)
    holds = any(local_parameter.shards for local_parameter in local_parameters)
    records = [record.encode(each).tolist() for each in found]
    return {
        "records": records,
        "whole": whole,
        "holds": holds,
        "other_weights": other_weights,
        "damage": damage,
    }


def _decide(findings: list[dict[str, Any]]) -> dict[str, Any]:
    for finding in findings:
        if "problem" in finding:
            return finding
    records = [each for finding in findings for each in finding["records"]]
    if damage := max(finding["damage"] for finding in findings):
        return {"record": next(iter(records), None), "damage": damage}
    if any(each != records[0] for each in records):
        return {"problem": "its parts were saved at different steps"}
    if records and any(finding["holds"] and not finding["records"] for finding in findings):
        return {"problem": "only some of the island's ranks have loaded it"}
    return {
        "record": next(iter(records), None),
        "whole": bool(records) and all(finding["whole"] for finding in findings),
        "other_weights": any(finding["other_weights"] for finding in findings),
    }


def _damaged(saved: Record | None, damage: str) -> Verdict:
    log.warning(
        "this island's checkpoint is damaged: %s. It will take the run's state from an island "
        "that has a sound copy",
        printable(damage),
    )
    return Verdict(saved, damage=damage)


def _discard(problem: str) -> Verdict:
    log.warning(
        "discarding the checkpoint's outer state, because %s; going on from the model's "
        "weights with fresh outer momentum",
        problem,
    )
    return Verdict()


def settle(
    ranks: Ranks,
    local_parameters: Sequence[LocalParameter],
    saved: Mapping[Tensor, Entry],
    mode: str,
    check_weights: bool,
    loaded: bool,
) -> Verdict:
    """`loaded`: the script has loaded weights, with or without outer state."""

    def inspect() -> dict[str, Any]:
        try:
            return _inspect(local_parameters, saved, mode, check_weights, loaded)
        except StaleError as error:
            return {"problem": str(error)}

    verdict = ranks.agree("its first optimizer step", inspect, _decide)
    if "problem" in verdict:
        return _discard(verdict["problem"])
    if header := verdict.pop("record"):
        header = record.decode(torch.tensor(header, device="cpu"))
    if "damage" in verdict:
        return _damaged(header, verdict["damage"])
    entries = {
        p: each for p, each in saved.items() if header and record.decode(each[record.HEADER])
    }
    return Verdict(header, entries, **verdict)
