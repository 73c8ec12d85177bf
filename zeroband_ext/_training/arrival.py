"""What an island has brought to a run, and what the log says if the run's state replaces it."""

from collections.abc import Collection

from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import log, printable
from zeroband_ext._model import loads, samples
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._training.coverage import stored


def _sample(local_parameters: Collection[LocalParameter]) -> Tensor:
    return samples.take(stored(each) for each in local_parameters if each.shards)


class Arrival:
    """Made before the island's first offer. `resumed` means from a checkpoint that is sound."""

    def __init__(
        self,
        schedule: _core.Schedule,
        local_parameters: Collection[LocalParameter],
        loaded: loads.Evidence,
        resumed: bool,
    ) -> None:
        self._schedule = schedule
        self._round = schedule.version.round
        self._local_parameters = local_parameters
        self._loaded = loaded
        self._resumed = resumed
        self._weights = _sample(local_parameters if loaded.rewritten and loaded.models else ())

    def report(self, adopted: bool) -> None:
        """Once the island holds the run's state."""
        version, own_step = self._schedule.version, self._schedule.steps
        if not adopted:
            if self._resumed:
                log.info("resumed at round %d, step %d", version.round, own_step)
            return
        self._warn_of_loss(version)
        if version.step > own_step:
            log.info(
                "joined at round %d, step %d of the run. This script's own step count is at %d; "
                "zeroband_ext.status().global_step lets it catch up",
                *(version.round, version.step, own_step),
            )

    def _warn_of_loss(self, version: _core.StateVersion) -> None:
        if self._resumed and version.round == self._round:
            log.warning(
                "another island has other weights for round %d than this island's checkpoint, and "
                "they replace these. Saves from within a step can differ so. Otherwise one of the "
                "two is damaged where no checksum reaches: keep a copy of this one",
                version.round,
            )
        elif self._loaded.score > version.loaded:
            log.warning(
                "the weights that this script has loaded are replaced by the run's, at its step "
                "%d. To start from the loaded ones, restart all islands with a new ZEROBAND_RUN",
                version.step,
            )
        elif version.step == 0 and self._most_weights_changed():
            log.warning(
                "the weights that this script has loaded are replaced by other ones, which %s has "
                "loaded. Nothing shows which are the better: load the same on every island",
                printable(version.first),
            )

    def _most_weights_changed(self) -> bool:
        """A new head on a pretrained model may rightly differ between the islands."""
        if not len(self._weights):
            return False
        changed = samples.differ(self._weights, _sample(self._local_parameters))
        return 2 * sum(changed) > len(changed)
