"""Exports the shared model from a checkpoint, in the memory of a few of its tensors.

Between rounds a checkpoint's weights are one island's own. The shared ones are the anchor, which is
in the optimizer's state.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from zeroband_ext._export import matching, outer_state, partitions, saved_files
from zeroband_ext._export.matching import Matcher, StateDict
from zeroband_ext._export.model_file import Destination, Exported, Spec
from zeroband_ext._export.outer_state import Entry
from zeroband_ext._export.saved_files import Key, Saved
from zeroband_ext._export.tensors import bytes_of, name_of
from zeroband_ext._training import record

NO_OUTER_STATE = (
    "the checkpoint has no outer state, so these are its weights as they are. They are the shared "
    "model only if they were saved after sync() or at the run's end. If the optimizer was saved to "
    "another file, name the folder that has both"
)
LISTED_KEYS = 6


def _is_just_after_a_round(saved: record.Record) -> bool:
    return min(saved.sent_at) == saved.steps and not saved.flying


def _no_model(source: Path, tensors: Mapping[Key, Saved]) -> ValueError:
    if any(key[1:2] == (saved_files.SHAPES,) for key in tensors):
        return ValueError(
            f"{source} lacks the model's state dict, which ZeRO-3 does not save; export the "
            "live run"
        )
    keys = sorted({key[1] if len(key) > 1 else key[0] for key in tensors})
    held = (
        f"it has tensors only under {', '.join(keys[:LISTED_KEYS])}"
        if keys
        else "it has no tensors that can be read without its classes"
    )
    return ValueError(
        f"{source} lacks the model's state dict: {held}. Save model.state_dict() with the "
        "optimizer's, or name the folder that has both"
    )


def _cover(
    entries: Sequence[Entry], state_dicts: Mapping[Key, StateDict]
) -> tuple[dict[Key, list[Entry]], list[Entry]]:
    """The state dicts that have the entries' parameters, and the entries that none has."""
    matchers = {key: Matcher(state_dict) for key, state_dict in state_dicts.items()}
    chosen, left = {}, list(entries)
    while left and matchers:
        found = {key: [e for e in left if each.candidates(e)] for key, each in matchers.items()}
        best = max(found, key=lambda key: len(found[key]))
        if not found[best]:
            break
        chosen[best] = found[best]
        left = [each for each in left if each not in found[best]]
        del matchers[best]
    return chosen, left


def _is_flat(entry: Entry, state_dicts: Mapping[Key, StateDict]) -> bool:
    """It stands for several parameters or for a part of one, as a flat master does."""
    if entry.is_named or entry.anchor is None or len(entry.anchor.shape) != 1:
        return False
    sizes = (math.prod(saved.shape) for each in state_dicts.values() for saved in each.values())
    return entry.anchor.shape[0] not in sizes


def _shared_model(
    entries: Sequence[Entry], saved: record.Record, state_dicts: Mapping[Key, StateDict]
) -> tuple[list[Key], dict[Saved, Saved], list[str]]:
    """The state dicts that make up the model, the anchors that replace weights, and warnings."""
    has_anchors = record.MODES[saved.mode] == "diloco"
    remedy = "Export a checkpoint that was saved after sync() or at the run's end, or the live run"
    if any(_is_flat(each, state_dicts) for each in entries):
        if not _is_just_after_a_round(saved):
            raise ValueError(
                "it was saved between two rounds, so its weights are one island's own, and it has "
                f"the shared ones only as flat partitions, without their names. {remedy}"
            )
        return list(state_dicts)[:1], {}, []
    chosen, left = _cover(entries, state_dicts)
    if left:
        raise ValueError(
            f"the model's state dict lacks the weights of {left[0]}, or they are damaged, or are "
            "of another step than the optimizer's state"
        )
    if not has_anchors:
        return list(chosen), {}, []
    anchors: dict[Saved, Saved] = {}
    for key, own in chosen.items():
        anchors |= Matcher(state_dicts[key]).anchors(own)
    shapes = {anchor: weights.shape for weights, anchor in anchors.items()}
    if outer_state.check(entries, saved, shapes):
        return list(chosen), anchors, []
    lack = "it lacks the outer state of some of the trained parameters"
    if not _is_just_after_a_round(saved):
        raise ValueError(f"{lack}. {remedy}")
    return list(chosen), {}, [f"{lack}, so its state dict may lack those parameters too"]


def export(source: Path, destination: Destination) -> Exported:
    files = saved_files.files_of(source)
    if destination.path.resolve() in (each.resolve() for each in files):
        raise ValueError(f"{destination.path} is a part of the checkpoint; write to another file")
    tensors = saved_files.read(files)
    entries, saved = outer_state.find(tensors)
    if not (state_dicts := matching.state_dicts_in(tensors)):
        raise _no_model(source, tensors)
    anchors: dict[Saved, Saved] = {}
    keys, notes = list(state_dicts)[:1], [NO_OUTER_STATE]
    if saved is not None:
        entries = partitions.by_parameter(entries, tensors)
        keys, anchors, notes = _shared_model(entries, saved, state_dicts)
    model = state_dicts[keys[0]]
    if len(keys) > 1:
        model = {f"{k[-1]}.{name}": each for k in keys for name, each in state_dicts[k].items()}
        notes.append(f"names begin with their model's key: {', '.join(key[-1] for key in keys)}")
    specs = {
        n: Spec(name_of(each.dtype), each.dtype.itemsize, each.shape) for n, each in model.items()
    }
    with destination.writing(specs) as file:
        for name, own in model.items():
            values = anchors.get(own, own).load().to(own.dtype).reshape(own.shape).contiguous()
            file.fill([name], [0] * values.ndim, values.shape, iter([bytes_of(values)]))
    origin = f"round {saved.round}, step {saved.step}, from " if saved else "from "
    return Exported(len(specs), file.nbytes, origin + str(source), notes)
