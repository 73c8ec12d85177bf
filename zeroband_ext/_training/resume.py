"""Decides, for the whole island, whether loaded outer state is to be used."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroband_ext._config.log import log
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._training import record, staging
from zeroband_ext._training.record import Entry, Record, StaleError

OTHER_WEIGHTS = "the model has other weights than it was saved with"


def _check_weights(local_parameter: LocalParameter, entry: Entry, saved: Record) -> None:
    seal = int(entry[record.HEADER][record.SEAL_POSITION])
    if seal and (own := record.seal_of(local_parameter)):
        if seal not in (own, record.seal_of(local_parameter, local_parameter.parameter.dtype)):
            raise StaleError(OTHER_WEIGHTS)
    elif record.ANCHOR in entry and min(saved.sent_at) == saved.steps and not saved.flying:
        # Just after a round the weights are the anchor, as far as their dtype can hold it.
        anchor = record.local_array(entry, record.ANCHOR, local_parameter)
        for shard in local_parameter.shards:
            weights = staging.on_host(local_parameter.local(), shard).float()
            if not torch.allclose(weights, staging.values_of(anchor, shard), 2**-7, 1e-6):
                raise StaleError(OTHER_WEIGHTS)


def _inspect(
    local_parameters: Sequence[LocalParameter],
    saved: Mapping[Tensor, Entry],
    mode: str,
    check_weights: bool,
) -> dict[str, Any]:
    found: set[Record] = set()
    whole = True
    for local_parameter in local_parameters:
        entry = saved.get(local_parameter.parameter, {})
        header = record.decode(entry[record.HEADER]) if entry else None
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
            if check_weights:
                _check_weights(local_parameter, entry, header)
        found.add(header)
    holds = any(local_parameter.shards for local_parameter in local_parameters)
    records = [record.encode(each).tolist() for each in found]
    return {"records": records, "whole": whole, "holds": holds}


def _decide(findings: list[dict[str, Any]]) -> dict[str, Any]:
    for finding in findings:
        if "problem" in finding:
            return finding
    records = [each for finding in findings for each in finding["records"]]
    if any(each != records[0] for each in records):
        return {"problem": "its parts were saved at different steps"}
    if records and any(finding["holds"] and not finding["records"] for finding in findings):
        return {"problem": "only some of the island's ranks have loaded it"}
    whole = all(finding["whole"] for finding in findings)
    return {"record": records[0], "whole": whole} if records else {}


def settle(
    ranks: Ranks,
    local_parameters: Sequence[LocalParameter],
    saved: Mapping[Tensor, Entry],
    mode: str,
    check_weights: bool,
) -> tuple[Record | None, bool]:
    """Returns the record to go on from, and whether every parameter has state under it."""

    def inspect() -> dict[str, Any]:
        try:
            return _inspect(local_parameters, saved, mode, check_weights)
        except StaleError as error:
            return {"problem": str(error)}

    verdict = ranks.agree("its first optimizer step", inspect, _decide)
    if "problem" in verdict:
        log.warning(
            "discarding the checkpoint's outer state, because %s; going on from the model's "
            "weights with fresh outer momentum",
            verdict["problem"],
        )
    if "record" not in verdict:
        return None, False
    return record.decode(torch.tensor(verdict["record"], device="cpu")), verdict["whole"]
