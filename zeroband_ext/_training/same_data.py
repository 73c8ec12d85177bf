"""Notices islands that train on the same data, which is no better than one island alone.

Rank 0 fingerprints the model's inputs at a few early steps. Where no forward call can be seen, a
sample of the first pseudo-gradients serves. It also checks the parts that DATA_SHARD names.
"""

import math
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeroband_ext._config.log import log, printable
from zeroband_ext._model.local_parameters import Shard, local_of
from zeroband_ext._model.samples import HostCopies
from zeroband_ext._session import data_plan
from zeroband_ext._torch import private
from zeroband_ext._training import staging

WATCHED_STEPS = 3
FINGERPRINTED_VALUES = 4096
SAMPLED_ARRAYS = SAMPLED_VALUES = 8
WARNING = """this island and %s train on the SAME DATA, so together they learn no faster than one.
  Read it through a shuffling DataLoader or a Hugging Face stream in a DataLoader: islands then get
  their own orders, or disjoint parts with ZEROBAND_DATA_SHARD=i/n. For any other source, use
      index = zeroband_ext.status().island_index
  in its seed (seed + 1000 * index) or to choose its files (stream.shard(islands, index))."""
PART_NOT_TAKEN = (
    "ZEROBAND_DATA_SHARD=%s has had NO EFFECT: the first step's data came from no source that "
    "zeroband can cut into parts. Those are torch's and torchdata's shuffling samplers, a Hugging "
    "Face stream in a DataLoader, and torchtitan's loader. Use one, or shard in the script"
)
PARTS_OVERLAP = (
    "the parts of the data OVERLAP: ZEROBAND_DATA_SHARD is %s here and %s. Give every island the "
    "same n and an i of its own"
)

_watchers: "weakref.WeakKeyDictionary[nn.Module, SameDataCheck]" = weakref.WeakKeyDictionary()


# A function, not a method, so that a model with this hook can still be copied and pickled.
def _see_inputs(module: nn.Module, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and module in _watchers:
        _watchers[module].see(private.tree_leaves((args, kwargs)))


def _capturing() -> bool:
    """A copy to the host would spoil the CUDA graph that is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class SameDataCheck:
    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._steps = 0
        self._inputs: dict[int, int] = {}
        self._copies: dict[int, HostCopies] = {}  # Of inputs that are not in `_inputs` yet.
        self._warned = False
        self._part = data_plan.current().part
        self._overlapping: set[str] = set()
        self._hooks = []  # A handle refers to its module only weakly.
        for root in roots:
            if not isinstance(root, torch.jit.ScriptModule):
                _watchers[root] = self
                self._hooks.append(root.register_forward_pre_hook(_see_inputs, with_kwargs=True))

    def see(self, inputs: list[Any]) -> None:
        # The first step's batch was drawn before the global generators were moved apart.
        if self._steps == 0 or self._steps in self._inputs | self._copies or _capturing():
            return
        tensors = [local_of(each) for each in inputs if isinstance(each, Tensor)]
        dense = [each for each in tensors if each.layout == torch.strided and not each.is_nested]
        if dense:
            strides = (each.numel() // FINGERPRINTED_VALUES | 1 for each in dense)
            values = [t.flatten()[::step].clone() for t, step in zip(dense, strides, strict=True)]
            self._copies[self._steps] = HostCopies(values)

    def count_step(self) -> None:
        self._steps += 1
        if self._steps == 1 and self._part and not data_plan.part_was_taken():
            log.warning(PART_NOT_TAKEN, self._part)
        if self._steps == WATCHED_STEPS + 1:
            self.stop()

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def note(self, arrays: Sequence[tuple[Tensor, Shard, Tensor | None]]) -> dict[str, Any]:
        """`arrays` are local tensors that are sent, each with its anchor if it has one."""
        sample: list[float] = []
        for local, shard, anchor in arrays[:: len(arrays) // SAMPLED_ARRAYS + 1]:
            every = slice(None, None, shard.count // SAMPLED_VALUES + 1)
            sent = staging.values_of(local, shard)[every].cpu()
            sample += (sent - (0 if anchor is None else anchor[every])).tolist()
        for step, copies in self._copies.items():
            values = [each.tolist() for each in copies.wait()]
            self._inputs[step] = zlib.crc32(repr(values).encode())
        self._copies = {}
        return {"inputs": list(self._inputs.values()), "sample": sample, "part": self._part}

    def compare(self, own: Mapping[str, Any], others: Mapping[str, Mapping[str, Any]]) -> None:
        twins = [name for name, other in others.items() if _alike(own, other)]
        if twins and not self._warned:
            self._warned = True
            log.warning(WARNING, ", ".join(twins))
        for name, other in others.items():
            # An island that has just joined sends no note.
            if "part" in other and name not in self._overlapping and _overlap(own, other):
                self._overlapping.add(name)
                log.warning(PARTS_OVERLAP, _shown(own), f"{_shown(other)} on {printable(name)}")


def _overlap(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    ours, theirs = a.get("part"), b.get("part")
    if not ours or not theirs:
        return bool(ours or theirs)
    return bool(ours[0] == theirs[0] or ours[1] != theirs[1])


def _shown(note: Mapping[str, Any]) -> str:
    return printable("/".join(map(str, note.get("part") or ["not set"])))


def _alike(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    inputs = a.get("inputs", [])
    # An input that never changes is not the data; the targets may be.
    if len(set(inputs)) > 1 and inputs == b.get("inputs"):
        return True
    sample, other = a.get("sample", []), b.get("sample", [])
    return len(sample) == len(other) and math.dist(sample, other) < 1e-3 * math.hypot(*sample)
