"""The look at the model before a round: what moves outside the rounds, and what to tell the run."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.session import Json
from zeroband_ext._training.averages import Averages
from zeroband_ext._training.constants import Constants
from zeroband_ext._training.coverage import size_of
from zeroband_ext._training.outside_modules import OutsideModules
from zeroband_ext._training.structure import BARE_MARK

if TYPE_CHECKING:
    from zeroband_ext._training.trainer import Trainer

# Bare tensors with at least this part of the moving weights' values are taken for their masters.
MASTERS_AT_LEAST = 0.1


class Inspection:
    def __init__(self, trainer: "Trainer", averages: Averages) -> None:
        self._trainer = trainer
        self._averages = averages
        self.outside_modules = OutsideModules()
        self.hidden: set[Tensor] = set()  # Modules' weights that bare tensors seem to stand for.
        self.state_note: Json = {}  # The latest note, without its request for a revision.

    def start(self) -> None:
        """Once the model is laid out."""
        trainer = self._trainer
        self._constants = Constants(trainer.structure, trainer.coverage.trained)
        self.outside_modules.find(trainer.structure)

    def look(self, levelled: Sequence[LocalParameter] = ()) -> tuple[Json, bool]:
        """Returns this rank's note, and whether it asks for a revision.

        The islands will take the mean of the `levelled` tensors after the round.
        """
        trainer = self._trainer
        changes, scope = trainer.changes, trainer.scope
        self._follow_structure()
        found = trainer.coverage.look()
        moving = [each for each in found.trained if each.parameter not in changes.bases]
        moving = [each for each in moving if not each.names <= changes.local]
        if scope is not None:
            moving = [each for each in (*moving, *found.rewritten) if each.parameter in scope]
            found.rewritten = []
        elif hidden := self._behind_masters(moving):
            self.hidden |= {each.parameter for each in hidden}
            moving = [each for each in moving if each.parameter not in self.hidden]
        proposal = trainer.revisions.proposal(moving)
        self.state_note = self._averages.note(found.rewritten, levelled)
        self.state_note |= self._constants.note(trainer.structure)
        return {**proposal, **self.state_note}, bool(
            proposal
        ) or trainer.schedule.wants_other_fragments

    def compare(self, outcome: Json) -> None:
        """After the round, with the other islands' notes."""
        self._constants.compare(outcome, self._trainer.session)

    def _follow_structure(self) -> None:
        """Takes in modules that have changed, and those that the script trains by hand."""
        trainer = self._trainer
        if trainer.structure.changed():
            trainer.revisions.resurvey()
        if trainer.scope:
            return
        if by_hand := self.outside_modules.look(trainer.structure, trainer.coverage.trained):
            trainer.changes.bases |= dict.fromkeys(by_hand)
            trainer.revisions.resurvey()

    def _behind_masters(self, moving: Sequence[LocalParameter]) -> list[LocalParameter]:
        """Of weights that train outside the rounds, those whose masters may be shared unmatched."""
        shared = self._trainer.model["parameters"]
        bare = sum(math.prod(p["shape"]) for p in shared if p["name"].startswith(BARE_MARK))
        modules = [each for each in moving if not each.name.startswith(BARE_MARK)]
        return modules if bare >= MASTERS_AT_LEAST * sum(map(size_of, modules)) else []
