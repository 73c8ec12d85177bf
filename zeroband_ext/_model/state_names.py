"""What a module's `state_dict()` would hold, found without calling it: that may be a collective."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from zeroband_ext._model import models
from zeroband_ext._model.local_parameters import FlatLocalParameter, LocalParameter
from zeroband_ext._torch import fsdp, private

# By package, the attribute under which a stack's wrapper keeps the script's model.
WRAPPED = {
    "deepspeed.runtime.engine": "module",
    "megatron.": "module",
    "lightning.fabric.": "_forward_module",
    "lightning_fabric.": "_forward_module",
}


class StateNames(NamedTuple):
    # By a parameter's name in the run. One that is tied has several.
    parameters: dict[str, list[str]]
    buffers: dict[str, tuple["weakref.ref[nn.Module]", str]]
    # FSDP1 takes a rank's part of a DTensor for a whole tensor. The true shape, and its offset.
    places: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]


def unwrapped(module: nn.Module) -> nn.Module:
    for package, attribute in WRAPPED.items():
        inner = private.children(module).get(attribute)
        if inner is not None and type(module).__module__.startswith(package):
            return unwrapped(inner)
    return module


def _every_path(
    module: nn.Module, path: str, above: frozenset[int]
) -> Iterator[tuple[str, nn.Module]]:
    """Unlike `models.walk`, it gives a module that is used in two places both of its paths."""
    yield path, module
    above |= {id(module)}
    for name, child in models.named_children(module):
        if id(child) not in above:
            yield from _every_path(child, models.join(path, name), above)


def find(root: nn.Module, prefix: str, known: Mapping[Tensor, LocalParameter]) -> StateNames:
    names = StateNames(defaultdict(list), {}, {})
    run_paths = {id(module): path for path, module in models.walk(root, prefix, set())}
    for path, module in _every_path(unwrapped(root), prefix, frozenset()):
        if fsdp.is_fsdp1_unit(module):
            own = [(each.name, each.name) for each in fsdp.originals_of(module)]
            for name, first in (*own, *fsdp.tied_names(module)):
                in_run = models.join(run_paths[id(module)], first)
                names.parameters[in_run].append(models.join(path, name))
            for name, place in fsdp.tensor_parallel_places(module).items():
                names.places[models.join(run_paths[id(module)], name)] = place
        for key, parameter in private.own_parameters(module).items():
            found = known.get(parameter)
            if found is not None and not isinstance(found, FlatLocalParameter):
                names.parameters[found.name].append(models.join(path, key))
        for key in private.own_buffers(module).keys() - private.non_persistent_buffers(module):
            names.buffers[models.join(path, key)] = weakref.ref(module), key
    return names._replace(parameters=dict(names.parameters))
