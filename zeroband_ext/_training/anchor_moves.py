"""Moves weights as far as the anchor has moved, so that an island keeps its own steps.

x + (new - old) rounds differently on each island, and no later round may come to mend that. So
values that have taken no step become the anchor's own.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from zeroband_ext._model.local_parameters import LocalParameter, Shard
from zeroband_ext._session.session import Json
from zeroband_ext._training import staging
from zeroband_ext._training.notes import gathering_in


def part_kept(outcome: Json, island: int, missed: float) -> float:
    """Of the pseudo-gradient of an island that has missed this many periods.

    The run has since made much of the same progress, so all of it would overshoot. A low weight in
    the mean does not prevent that if the others have no steps left, as in `sync()` or at the end.
    """
    alone = any(each["id"] != island for each in gathering_in(outcome))
    return 1 / max(missed, 1) / (2 + missed if alone else 1)


def rebase(local: Tensor, shard: Shard, old: Tensor, new: Tensor, kept: float) -> None:
    own = staging.on_host(local, shard)
    staging.write(local, shard, new.where(own == old.to(own), (own - old).mul_(kept).add_(new)))


def add_exactly(
    local: Tensor, shard: Shard, new: Tensor, change: Tensor, add_change: Callable[[], None]
) -> None:
    """For a round with no step after it, whose `change` leads from the sent values to `new`."""
    as_sent = (new - staging.on_host(local, shard)).to(change.dtype) == change
    add_change()
    staging.write(local, shard, new.where(as_sent, staging.on_host(local, shard)))


def move_slow_copies(before: Mapping[LocalParameter, Tensor]) -> None:
    """`before` has the earlier weights of those parameters that have slow copies."""
    for local_parameter, values in before.items():
        now = local_parameter.local().float()
        for copy in local_parameter.slow:
            lead = (copy - values.to(copy.device, torch.float32)) * local_parameter.lead_kept
            copy.copy_(lead + now.to(copy.device))
