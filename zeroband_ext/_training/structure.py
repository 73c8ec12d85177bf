"""The model as structure: every parameter and buffer of the modules around some tensors.

Nothing here looks at what trains at the moment. Modules are held weakly.
"""

import gc
import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from zeroband_ext._model import masters, models, state_names
from zeroband_ext._model.local_parameters import (
    LocalParameter,
    Place,
    flat_local_parameters,
    is_dtensor,
    local_parameter_of,
)
from zeroband_ext._model.masters import Masters
from zeroband_ext._stacks import deepspeed, megatron
from zeroband_ext._torch import fsdp, private

BARE_MARK = "#"


@dataclass(eq=False)
class Root:
    """An outermost module; or, with none, one tensor that belongs to no module."""

    module: "weakref.ref[nn.Module] | None" = None
    prefix: str = ""
    parameters: dict[Tensor, LocalParameter] = field(default_factory=dict)
    # What rounds can share: the masters that stand for parameters, and all other parameters.
    local_parameters: dict[Tensor, LocalParameter] = field(default_factory=dict)
    buffers: dict[str, tuple["weakref.ref[nn.Module]", str]] = field(default_factory=dict)
    sharded: list["weakref.ref[nn.Module]"] = field(default_factory=list)
    module_ids: set[int] = field(default_factory=set)
    listed: list[Tensor] = field(default_factory=list)  # To notice a change by.
    buffer_count: int = 0
    names: state_names.StateNames = field(
        default_factory=lambda: state_names.StateNames({}, {}, {})
    )
    # No optimizer is known to train it, but tensors outside any module may be its masters.
    suspected: bool = False


class Structure:
    def __init__(self, roots: list[Root], found: Masters) -> None:
        self.roots = roots
        self.masters = found
        self.parameters = {p: each for root in roots for p, each in root.parameters.items()}
        self.local_parameters = {
            p: each for root in roots for p, each in root.local_parameters.items()
        }
        # An optimizer of a suspected module is no optimizer of the model.
        self.trainable = {
            p: each for r in roots if not r.suspected for p, each in r.local_parameters.items()
        }

    def around(self, tensors: Collection[Tensor]) -> "Structure":
        """Only the roots that have any of these, so that the rest can be freed."""
        kept = {
            root for root in self.roots if any(each in tensors for each in root.local_parameters)
        }
        bare = any(root.module is None for root in kept)
        roots = [root for root in self.roots if root in kept or (bare and root.suspected)]
        return Structure(roots, self.masters)

    @property
    def modules(self) -> list[nn.Module]:
        found = (root.module() for root in self.roots if root.module)
        return [each for each in found if each is not None]

    @property
    def abandoned(self) -> bool:
        """True once the script has let go of all its modules."""
        trained = [root.module for root in self.roots if root.module and not root.suspected]
        return bool(trained) and all(module() is None for module in trained)

    def has_module(self, module: nn.Module) -> bool:
        return any(id(module) in root.module_ids for root in self.roots)

    def buffers(self) -> dict[str, Tensor]:
        """The persistent ones. A module may assign a new tensor to a buffer at any step."""
        found = {}
        for root in self.roots:
            for name, (reference, key) in root.buffers.items():
                module = reference()
                if (
                    module is not None
                    and (buffer := private.own_buffers(module).get(key)) is not None
                ):
                    found[name] = buffer
        return found

    def reshard(self) -> None:
        for root in self.roots:
            for reference in root.sharded:
                if (module := reference()) is not None:
                    fsdp.reshard(module)

    def gather(self) -> None:
        """A collective. Outside a stack's own step, it brings masters' changes to every rank."""
        for gather in self.masters.gathers:
            gather()

    def changed(self) -> bool:
        """True if a parameter has been added, removed, replaced or resized, or a buffer added."""
        for root in self.roots:
            if root.module is not None:
                module = root.module()
                listed = [] if module is None else private.parameters_in([module])
                if list(map(id, listed)) != list(map(id, root.listed)):
                    return True
                if module is not None and models.count_buffers(module) != root.buffer_count:
                    return True
        return any(each.resized for each in self.local_parameters.values())


def _live_roots(tensors: Sequence[Tensor]) -> tuple[list[nn.Module], list[Any]]:
    """All modules, and each outermost one with its parameters' names."""
    for frozen_too in (False, True):
        modules = models.live_instances(nn.Module, frozen_too)
        for module in filter(fsdp.is_sharded, modules):
            fsdp.reshard(module)  # With gathered weights, modules do not show the optimizer's.
        roots = [(each, models.names_in(each)) for each in models.outermost(modules)]
        if all(any(t in names for _, names in roots) for t in tensors) or not gc.get_freeze_count():
            break
    return modules, roots


def _read(
    module: nn.Module, prefix: str, taken: Collection[Tensor], names: Mapping[Tensor, str]
) -> Root:
    root = Root(weakref.ref(module), prefix, listed=private.parameters_in([module]))
    root.buffer_count = models.count_buffers(module)
    seen_buffers = set()
    for path, inner in models.walk(module, prefix, root.module_ids):
        if fsdp.is_sharded(inner):
            root.sharded.append(weakref.ref(inner))
        if fsdp.is_fsdp1_unit(inner):
            originals = [models.join(path, each.name) for each in fsdp.originals_of(inner)]
            for local_parameter in flat_local_parameters(inner, originals):
                root.parameters.setdefault(local_parameter.parameter, local_parameter)
        for key, buffer in private.own_buffers(inner).items():
            persistent = key not in private.non_persistent_buffers(inner)
            if persistent and (buffer is None or id(buffer) not in seen_buffers):
                seen_buffers.add(id(buffer))
                root.buffers[models.join(path, key)] = weakref.ref(inner), key
    present = {p: models.join(prefix, name) for p, name in models.names_in(module).items()}
    in_use = set(present.values())
    places: dict[Any, Place] = {}
    for parameter, name in present.items():
        if parameter not in root.parameters and not nn.parameter.is_lazy(parameter):
            # Pruning renames a parameter. It keeps its name in the run, unless another takes that.
            earlier = names.get(parameter, name)
            root.parameters[parameter] = local_parameter_of(
                parameter, name if earlier in in_use else earlier, places
            )
    root.parameters = {p: each for p, each in root.parameters.items() if p not in taken}
    return root


def _note_replicas(
    modules: list[nn.Module], local_parameters: Mapping[Tensor, LocalParameter]
) -> None:
    for ddp in modules:
        if isinstance(ddp, DistributedDataParallel) and private.is_live_ddp(ddp):
            first = min(dist.get_process_group_ranks(ddp.process_group))
            for parameter in private.ddp_parameters(ddp):
                if (replica := local_parameters.get(parameter)) is not None:
                    replica.partners = [*replica.partners, first]


def _note_tensor_parallelism(
    local_parameters: Collection[LocalParameter], beside_fsdp: bool
) -> None:
    """What a plan leaves alone is repeated along the mesh on which the rest is split."""
    meshes: dict[LocalParameter, Any] = {
        each: each.parameter.device_mesh  # type: ignore[attr-defined]
        for each in local_parameters
        if is_dtensor(each.parameter)
    }
    if not meshes:
        return
    sizes = {key: mesh.size() for key, mesh in {id(m): m for m in meshes.values()}.items()}
    widest = max(meshes.values(), key=lambda mesh: sizes[id(mesh)])
    first_rank = int(widest.mesh.min())
    for local_parameter in local_parameters:
        # Beside FSDP, a plain tensor is one that it was told to ignore, such as an expert.
        if (
            sizes[id(meshes[local_parameter])] < sizes[id(widest)]
            if local_parameter in meshes
            else not beside_fsdp
        ):
            local_parameter.likely_partners = [first_rank]


def _find_masters(
    tensors: Sequence[Tensor], owned: Mapping[Tensor, None], earlier: Masters
) -> Masters:
    found, held = Masters(), set(tensors)
    if unowned := [each for each in tensors if each not in owned]:
        for stack in (deepspeed, megatron):
            stack.add_masters(found, set(unowned))
        # In the middle of a step a master no longer equals its parameter.
        for master, spans in earlier.spans.items():
            if master in held and all(span.parameter in owned for span in spans):
                found.add(master, found.spans.get(master, spans))
        free = (each for each in owned if each not in held and not nn.parameter.is_lazy(each))
        masters.match(found, unowned, [each for each in free if each.requires_grad])
    return found


def _read_all(modules: Sequence[nn.Module], earlier: Structure) -> list[Root]:
    """A module whose names clash with those before it gets a prefix."""
    names = {parameter: each.name for parameter, each in earlier.parameters.items()}
    prefixes = {id(root.module()): root.prefix for root in earlier.roots if root.module}
    roots: list[Root] = []
    parameters: dict[Tensor, LocalParameter] = {}
    for module in sorted(modules, key=lambda each: id(each) not in prefixes):
        own = {name for p, name in models.names_in(module).items() if p not in parameters}
        clash = own & {local_parameter.name for local_parameter in parameters.values()}
        prefix = prefixes.get(id(module), f"model{len(roots)}" if clash else "")
        roots.append(_read(module, prefix, parameters, names))
        parameters.update(roots[-1].parameters)
        roots[-1].names = state_names.find(module, prefix, parameters)
    return roots


def _bare_roots(tensors: Sequence[Tensor], names: Mapping[Tensor, str]) -> list[Root]:
    used = set(names.values())
    numbered = (name for n in itertools.count() if (name := f"{BARE_MARK}{n}") not in used)
    return [
        Root(local_parameters={t: local_parameter_of(t, names.get(t) or next(numbered))})
        for t in tensors
    ]


def survey(
    tensors: Sequence[Tensor],
    earlier: Structure | None = None,
    given_names: Mapping[Tensor, str] | None = None,
) -> Structure:
    """Looks through the whole heap, so it is for rare moments. Names of `earlier` are kept."""
    earlier = earlier or Structure([], Masters())
    modules, outermost = _live_roots(tensors)
    owned = dict.fromkeys(parameter for _, names in outermost for parameter in names)
    # A parameter that has left its module does not come back as a bare tensor.
    tensors = [t for t in dict.fromkeys(tensors) if t in owned or t not in earlier.parameters]
    found = _find_masters(tensors, owned, earlier.masters)
    chosen = list(models.cover(outermost, [*tensors, *(p for p in owned if p in found.backed)]))
    known = {
        p: h.name for r in earlier.roots if not r.module for p, h in r.local_parameters.items()
    }
    unowned = [each for each in tensors if each not in owned and each not in found.spans]
    bare = _bare_roots(unowned, {**known, **(given_names or {})})
    suspects = [
        module
        for module, names in (outermost if bare else ())
        if module not in chosen and any(each.requires_grad for each in names)
    ]
    roots = _read_all([*chosen, *sorted(suspects, key=lambda each: type(each).__name__)], earlier)
    parameters = {p: each for root in roots for p, each in root.parameters.items()}
    _note_replicas(modules, parameters)
    everything = [
        *parameters.values(),
        *(h for root in bare for h in root.local_parameters.values()),
    ]
    _note_tensor_parallelism(everything, beside_fsdp=any(root.sharded for root in roots))
    for root in roots:
        root.suspected = any(root.module and root.module() is each for each in suspects)
        root.local_parameters = {
            p: each for p, each in root.parameters.items() if p not in found.backed
        }
    for master, spans in found.spans.items():
        homes = (root for root in roots if not spans or spans[0].parameter in root.parameters)
        next(homes).local_parameters[master] = masters.local_parameter_for(
            master, spans, parameters
        )
    return Structure([*roots, *bare], found)
