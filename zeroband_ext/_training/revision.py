"""Agrees with the other islands on which tensors are shared.

An island asks for a revision in place of a round, and names what it wants shared. That round and
a second one move nothing; in the second, each island says which of those names it lacks. All then
offer the union of what all have. An island that was not there is told the run's model instead.
"""

import json
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from zeroband_ext._config.log import first_of, log
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.session import Json
from zeroband_ext._training import layout
from zeroband_ext._training.changes import Bases, Load, base_of
from zeroband_ext._training.notes import said_by, said_in
from zeroband_ext._training.policy import amendment_of
from zeroband_ext._training.selection import Request, Selection, select
from zeroband_ext._training.structure import Structure, survey

if TYPE_CHECKING:
    from zeroband_ext._training.trainer import Trainer


def _shapes_of(local_parameters: Collection[LocalParameter]) -> dict[str, list[int]]:
    return {shard.name: list(shard.shape) for each in local_parameters for shard in each.shards}


class Revisions:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._orphans: set[str] = set()  # Shared names that have left this island's modules.

    def _survey(self, extra: Collection[Tensor]) -> Structure:
        trainer = self._trainer
        return survey(
            [*trainer.local_parameters, *trainer.changes.bases, *extra], trainer.structure
        )

    def resurvey(self, extra: Collection[Tensor] = ()) -> None:
        """Takes in changes to the modules, and the modules of `extra`. It shares nothing new."""
        trainer = self._trainer
        kept = {*trainer.local_parameters, *trainer.changes.bases, *extra}
        trainer.use_structure(self._survey(extra).around(kept))

    def proposal(self, uncovered: Sequence[LocalParameter]) -> Json:
        """For this rank's note; empty if it asks for no revision."""
        trainer, changes = self._trainer, self._trainer.changes
        changes.extra_copies = 0
        changes.bases |= {each.parameter: changes.bases.get(each.parameter) for each in uncovered}
        extras = [
            extra
            for extra in changes.extras.values()
            if not extra.proposed and extra.has_lasted(trainer.schedule.round_at)
        ]
        for extra in extras:
            extra.proposed = True
            if extra.scratch:
                log.warning(
                    "a tensor of shape %s outside the model has its own optimizer, and is reset or "
                    "solved for anew between the model's steps, so it stays this island's own. To "
                    "share it, give it to the model's optimizer",
                    list(next(iter(extra.bases)).shape),
                )
        extra_tensors = [tensor for extra in extras if not extra.scratch for tensor in extra.bases]
        known = (
            self._survey(extra_tensors) if extra_tensors else trainer.structure
        ).local_parameters
        altered = [
            tensor
            for tensor, each in trainer.local_parameters.items()
            if each.resized or known.get(tensor, each).name != each.name
        ]
        wanted = [
            known[each] for each in (*changes.bases, *extra_tensors, *altered) if each in known
        ]
        shapes = _shapes_of([each for each in wanted if not each.names <= changes.local])
        orphans = {
            each.name for tensor, each in trainer.local_parameters.items() if tensor not in known
        }
        proposal = {
            "wants": shapes,
            "orphans": bool(orphans - self._orphans),
            "load": (load := changes.load) and [load.step, load.early, load.back_to_start],
        }
        self._orphans = orphans
        if not shapes:
            changes.local |= {name for each in wanted for name in each.names}
            changes.bases = {}
        return {key: value for key, value in proposal.items() if value}

    def _select(self, names: Collection[str], everything_primary: bool) -> Selection:
        trainer = self._trainer

        def request() -> Request:
            optimized = trainer.optimized()
            structure = self._survey([*optimized, *trainer.changes.all_bases()])
            primary = structure.local_parameters if everything_primary else trainer.local_parameters
            return Request(structure, names, primary, {*optimized, *trainer.local_parameters})

        return select(trainer.session.ranks, request)

    def _rebuild(self, selection: Selection, names: Collection[str], fresh: Bases) -> None:
        """A tensor that has left the modules here is kept, as long as others still have it."""
        trainer = self._trainer
        local_parameters = selection.local_parameters(names)
        present = selection.request.structure.local_parameters
        local_parameters += [
            each
            for tensor, each in trainer.local_parameters.items()
            if tensor not in present and each.name in names and each.name not in selection.shapes
        ]
        structure = selection.request.structure.around(
            {each.parameter for each in local_parameters}
        )
        trainer.rebuild(
            structure, local_parameters, {**trainer.changes.all_bases(), **fresh}, fresh.keys()
        )
        trainer.changes.bases = {}

    def conform(self, outcome: Json) -> bool:
        """Takes the run's model. False if this island has no such model."""
        trainer, model = self._trainer, outcome["model"]
        theirs = outcome["state"]["revision"]
        if trainer.moving_on and model["generation"] < trainer.generation:
            trainer.schedule.outbid(theirs)  # It still waits for the others to follow.
            return True
        trainer.generation = model["generation"]
        trainer.schedule.conform_to(theirs)
        trainer.schedule.use_fragments_of(json.dumps(outcome["policy"]))
        names = layout.shapes_in(model)
        selection = self._select(names, everything_primary=True)
        if names.keys() <= selection.shapes.keys():
            before = trainer.local_parameters
            self._rebuild(selection, names, {})
            # What it trains and the run does not, it proposes at its next round.
            left_out = (
                before.keys() - trainer.local_parameters.keys()
            ) & trainer.structure.local_parameters.keys()
            trainer.changes.bases = {each: base_of(before[each].own()) for each in left_out}
        return bool(trainer.model == model)

    def carry_out(self, outcome: Json) -> None:
        """After a round in which any island asked for a revision. Prepares this island's offer."""
        trainer, changes = self._trainer, self._trainer.changes
        shared = layout.shapes_in(trainer.model)
        wanted = {name: shape for each in said_in(outcome, "wants") for name, shape in each.items()}
        selection = self._select({*shared, *wanted}, everything_primary=False)
        lacking = [
            n for n, shape in {**shared, **wanted}.items() if selection.shapes.get(n) != shape
        ]
        answers = trainer.poll({"lacks": lacking})
        if answers["model"] is not None:
            trainer.conform(answers)
            return
        if not answers["ballot"]:  # It was cut off, and has taken the run's state instead.
            return
        lacks = [{n for each in said_by(c, "lacks") for n in each} for c in answers["contributors"]]
        self._check_shapes(shared, wanted, selection, lacks)
        declined = (wanted.keys() - shared.keys()) & set.union(*lacks)
        names = (shared.keys() - set.intersection(*lacks) | wanted.keys()) - declined
        self._report(shared, wanted, declined)
        changes.local |= declined
        own = next(each for each in outcome["contributors"] if each["id"] == trainer.session.id)
        has_steps = bool(said_by(own, "steps"))
        fresh = self._loaded(outcome, own)
        trainer.schedule.revise(has_steps, fresh is not None)
        if trainer.schedule.wants_other_fragments:
            trainer.schedule.use_fragments_of(json.dumps(amendment_of(trainer.schedule)["policy"]))
        self._rebuild(selection, names, fresh or {})

    def _check_shapes(
        self, shared: Json, wanted: Json, selection: Selection, lacks: list[set[str]]
    ) -> None:
        """A parameter cannot have two shapes. The majority goes on; in a tie, the new shape."""
        for name, shape in wanted.items():
            own = selection.shapes.get(name)
            outvoted = 2 * sum(name in each for each in lacks) > len(lacks)
            if name in shared and shape != shared[name] and (own == shape) == outvoted:
                theirs = shared[name] if outvoted else shape
                self._trainer.session.close()
                raise self._trainer.session.failure(
                    f"parameter {name} has shape {own} here and {theirs} in the run; resize it at "
                    "the same step on every island"
                )
            if outvoted and name in shared:
                wanted[name] = shared[name]

    @staticmethod
    def _report(shared: Json, wanted: Json, declined: set[str]) -> None:
        if added := {name for name in wanted if name not in declined and name not in shared}:
            values = sum(math.prod(wanted[name]) for name in added)
            log.info(
                "%d more values are being trained, and join the rounds: %s", values, first_of(added)
            )
        if declined:
            log.info("not every island and rank has %s, which stays local", first_of(declined))

    def _loaded(self, outcome: Json, own: Json) -> Bases | None:
        """The weights that the run is to start again from, if this island has them."""
        trainer = self._trainer
        seen, trainer.changes.load = trainer.changes.load, None
        if not (by_rank := said_by(own, "load")):
            return None
        # A rank that holds few values may have judged otherwise, and all must act alike.
        steps, early, back = zip(*by_rank, strict=True)
        load = Load(
            seen.bases if seen else dict.fromkeys(trainer.local_parameters),
            steps[0],
            all(early),
            all(back),
        )
        trained = (each for each in outcome["contributors"] if said_by(each, "steps"))
        unanimous = all(said_by(each, "load") for each in trained)
        return trainer.start_again(load, agreed=unanimous or trainer.schedule.version.round == 0)
