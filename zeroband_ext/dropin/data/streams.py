"""Hugging Face's `datasets.IterableDataset`. Import this only once the script has imported that.

A stream is cut into parts: by file if it has enough files, else by row. Under DATA_SHARD an island
reads its part. Otherwise there is a part for each island, and an island reads its own first and
then the others, so an epoch keeps its rows and its length.
"""

import copy
from collections.abc import Iterator
from typing import Any

from datasets import iterable_dataset as hf  # type: ignore[import-untyped, import-not-found]

from zeroband_ext._config.log import log
from zeroband_ext._config.values import Part
from zeroband_ext._session.data_plan import DataPlan

# In a saved state: how many parts of the epoch have been read to their end.
PARTS_READ = "zeroband_parts_read"


def vary(stream: Any, plan: DataPlan) -> None:
    """Changes the stream in place, since the script and its loader both hold it."""
    if type(stream) not in (hf.IterableDataset, IslandStream):
        return  # A subclass may read in any way. The warnings about the data still apply.
    if plan.part:
        parts = [plan.part]
        plan.mark_taken()
    else:
        parts = [Part((plan.number + n) % plan.islands, plan.islands) for n in range(plan.islands)]
    if getattr(stream, "_parts", None) != parts:
        unit = "files" if _by_file(stream._ex_iterable, parts[0].of) else "rows"
        extent = "only" if plan.part else "first"
        log.info(
            "of the training stream's %s, this island reads part %s %s", unit, parts[0], extent
        )
    # A subclass, not a patch, so that it also reaches workers that are spawned.
    stream.__class__ = IslandStream
    stream._parts = parts


class IslandStream(hf.IterableDataset):  # type: ignore[misc]
    _parts: list[Part]
    _reading: tuple[int, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        start = self._start()
        for done in range(start.get(PARTS_READ, 0), len(self._parts)):
            part = self._part(done)
            part.load_state_dict(start or None)
            self._reading, start = (done, part), {}
            yield from part

    def state_dict(self) -> dict[str, Any]:
        if self._reading is None:
            # A cut adds stages to the stream, and a state fits only the stages that it came from.
            first = self._part(0)
            first._prepare_ex_iterable_for_iteration()
            return {**first.state_dict(), PARTS_READ: 0}
        done, part = self._reading
        return {**part.state_dict(), PARTS_READ: done}

    def _start(self) -> dict[str, Any]:
        """The loaded state, if it says where in this epoch to go on."""
        start: dict[str, Any] = self._starting_state_dict or {}
        if not start or start["epoch"] != self.epoch:
            return {}
        if PARTS_READ in start:
            return start
        if start != super().state_dict():  # Which is the state before the first row.
            log.warning(
                "the stream's saved position is from before it was cut into parts for islands, so "
                "this epoch starts again; ZEROBAND_VARY_DATA=0 leaves the stream whole"
            )
        return {}

    def _part(self, number: int) -> Any:
        part = object.__new__(hf.IterableDataset)  # copy.copy would share the attributes.
        vars(part).update(vars(self), _reading=None, _starting_state_dict=None)
        part._ex_iterable = _cut(self._ex_iterable, self._parts[number])
        return part


def _inputs(stage: Any) -> list[Any]:
    return (
        [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    )


def _counts_rows(stage: Any) -> bool:
    """Cutting the input of `skip` or `take` would move rows between training and validation."""
    return isinstance(stage, hf.SkipExamplesIterable | hf.TakeExamplesIterable)


def _any_counts_rows(stage: Any) -> bool:
    return _counts_rows(stage) or any(map(_any_counts_rows, _inputs(stage)))


def _by_file(stage: Any, parts: int) -> bool:
    return stage.num_shards >= parts and not _any_counts_rows(stage)


def _cut(stage: Any, part: Part) -> Any:
    if _by_file(stage, part.of):
        return stage.shard_data_sources(part.of, part.number, contiguous=False)
    return _cut_rows(stage, part)


def _cut_rows(stage: Any, part: Part) -> Any:
    """As near the source as can be: ahead of any shuffle, and of the work of `map`."""
    if _counts_rows(stage) or not hasattr(stage, "ex_iterable"):
        if stage.iter_arrow:  # Its saved position is exact only in batches of one row.
            stage = hf.RebatchedArrowExamplesIterable(stage, batch_size=1)
        return hf.StepExamplesIterable(stage, step=part.of, offset=part.number)
    stage = copy.copy(stage)
    stage.ex_iterable = _cut_rows(stage.ex_iterable, part)
    return stage
