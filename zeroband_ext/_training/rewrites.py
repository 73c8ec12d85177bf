"""Notices weights that the script changes between two steps, and tells a load from an edit.

An edit, such as a clamp, counts as the island's progress. A load is a new start: it comes before
the first round, or with a restored or new optimizer, or goes back to the first weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from zeroband_ext._config.log import log
from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import PLAIN, LocalParameter
from zeroband_ext._torch import private
from zeroband_ext._training.changes import Load, base_of
from zeroband_ext._training.coverage import stored

WATCHED_TENSORS = 8
# Weights are unrelated to the start below this correlation; a few steps leave it near 1.
RELATED = 0.5
# Each look waits for the device, so a script that keeps putting the weights back is left alone.
MAX_IDLE_LOOKS = 3


def _versions_of(watched: Sequence[LocalParameter]) -> list[tuple[int, int]]:
    """An assignment to `.data` changes only the address."""
    version_of = private.version_of
    return [
        (version_of(p), p.data_ptr() if type(p) in PLAIN and type(each) is LocalParameter else 0)
        for each in watched
        for p in [each.parameter]
    ]


def _are_unrelated(now: Tensor, start: Tensor) -> bool:
    varied = start.std(1) > 0
    a, b = (rows[varied] - rows[varied].mean(1, keepdim=True) for rows in (now, start))
    return bool(varied.any()) and bool(torch.cosine_similarity(a, b).median() < RELATED)


class Rewrites:
    def __init__(self) -> None:
        self._local_parameters: Sequence[LocalParameter] = ()
        self._watched: list[LocalParameter] = []
        self._versions: list[tuple[int, int]] = []
        self._first: Tensor | None = None  # The weights that this process began with.
        self._start: Tensor | None = None  # The same, or else the run's weights at the join.
        self._before_load: Tensor | None = None
        self._optimizer_loaded = False
        self._loaded_in_round = -2
        self._latest: Tensor | None = None  # Values of one tensor after the last step.
        self._idle_looks = 0
        self.expected = False  # Edits are known to happen, and are not looked at.

    def watch(self, local_parameters: Sequence[LocalParameter]) -> None:
        self._local_parameters = local_parameters
        watched = list(local_parameters[:: len(local_parameters) // WATCHED_TENSORS + 1])
        if [id(h.parameter) for h in watched] != [id(h.parameter) for h in self._watched]:
            self._watched, self._before_load = watched, None
            self._first = self._sample() if self._first is None else torch.empty(0)
        self.accept()

    def note_start(self) -> None:
        self._start = self._sample()
        self.accept()

    def _sample(self) -> Tensor:
        return samples.take(map(stored, self._watched))

    def accept(self) -> None:
        """What an optimizer has written is no rewrite."""
        self._versions = _versions_of(self._watched)
        self._latest = None if self.expected else self._few_values()

    def _few_values(self) -> Tensor | None:
        """They stay on the device, so nothing waits for them."""
        return samples.on_device(stored(self._watched[0])) if self._watched else None

    def _values_changed(self) -> bool | None:
        """Since the last step, in the one tensor for which that is known."""
        before, now = self._latest, self._few_values()
        if before is None or now is None:
            return None
        return not torch.allclose(now.to(before), before, 1e-5, 1e-7)

    def before_model_load(self) -> None:
        if self._before_load is None:
            self._before_load = self._sample()

    def optimizer_loaded(self) -> None:
        self._optimizer_loaded = True

    def look(self, step: int, rounds: int, new_optimizer: bool) -> Load | None:
        """Before a step. `rounds` are those that this process has held."""
        before, self._before_load = self._before_load, None
        restored, self._optimizer_loaded = new_optimizer or self._optimizer_loaded, False
        versions = _versions_of(self._watched)
        # A tensor that has been resized starts afresh by itself, and says nothing of the others.
        restored = restored and not any(each.resized for each in self._local_parameters)
        # A write through `.data` leaves no trace but in the values.
        if (
            versions == self._versions
            and before is None
            and not (restored and self._values_changed())
        ):
            return None
        touched = sum(a != b for a, b in zip(versions, self._versions, strict=True))
        if before is None and self.expected and not restored:
            return None
        # SAM moves the weights only to take a gradient, and puts them back.
        if before is None and versions[0] != self._versions[0] and self._values_changed() is False:
            self._idle_looks += 1
            self.expected = self._idle_looks >= MAX_IDLE_LOOKS
            return None
        self._versions = versions
        now = self._sample()
        if before is not None and torch.equal(now, before):
            return None  # Other weights were swapped in and out again, for an evaluation.
        back = self._first is not None and torch.equal(now, self._first)
        start = self._start if self._start is not None and self._start.shape == now.shape else now
        wholesale = before is not None or 2 * touched > len(versions)
        early = rounds == 0 and (before is not None or _are_unrelated(now, start))
        habit = rounds - self._loaded_in_round < 2 and not back
        if not (restored or (wholesale and (early or back))) or habit:
            self._loaded_in_round = rounds if habit else self._loaded_in_round
            self._warn_of_edit()
            return None
        self._loaded_in_round = rounds
        (log.info if rounds == 0 else log.warning)(
            "the script has rewritten the weights as a whole, after step %d. If every island does, "
            "the run starts again from them at the next round, with fresh outer momentum",
            step,
        )
        bases = {each.parameter: base_of(each.own()) for each in self._local_parameters}
        return Load(bases, step, rounds == 0, back)

    def _warn_of_edit(self) -> None:
        # An optimizer with slow weights may swap them in for an evaluation.
        if not self.expected and not any(each.slow for each in self._local_parameters):
            log.warning(
                "the script has rewritten weights between two steps. The change counts as this "
                "island's progress, and goes to the whole run at the next round; to roll a run "
                "back, restart it with a new ZEROBAND_RUN"
            )
        self.expected = True
