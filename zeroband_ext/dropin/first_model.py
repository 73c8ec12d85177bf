"""Chooses the tensors that a model shares from its first step."""

from collections.abc import Collection, Sequence

from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._model.masters import MasterLocalParameter
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._training.selection import Request, select
from zeroband_ext._training.structure import Structure, survey
from zeroband_ext.dropin import optimizers


def is_beside_the_model(optimizer: Optimizer) -> bool:
    """True if it has only bare tensors, such as a perturbation, and another has a module's."""
    own = optimizers.all_parameters_of(optimizer)
    others = set(optimizers.all_parameters()).difference(own)
    if not others:
        return False
    roots = survey([*own, *others]).roots
    in_modules = {tensor for root in roots if root.module for tensor in root.local_parameters}
    return in_modules.isdisjoint(own) and not in_modules.isdisjoint(others)


def _trained_by(optimizer: Optimizer, structure: Structure) -> list[Tensor]:
    held = [
        each
        for each in optimizers.all_parameters_of(optimizer)
        if each in structure.local_parameters
    ]
    trained = [each for each in held if each.requires_grad or each.grad is not None]
    # An optimizer with nothing to train at this moment is a GAN's other half, waiting its turn.
    return trained or [p for p in held if p in structure.parameters and p.is_floating_point()]


def choose(
    ranks: Ranks,
    candidates: Sequence[Optimizer],
    first: Optimizer | None,
    loaded: Collection[Tensor],
) -> tuple[Structure, list[LocalParameter]]:
    """`first` is the optimizer that is stepping, and `loaded` are tensors with outer state."""
    if not candidates:
        raise RuntimeError("there is nothing to share yet: make an optimizer, or a DiLoCo")

    def request() -> Request:
        held = dict.fromkeys(p for each in candidates for p in optimizers.all_parameters_of(each))
        structure = survey(list(held))
        masters = [
            p
            for p, each in structure.local_parameters.items()
            if isinstance(each, MasterLocalParameter)
        ]
        resumed = [each for each in loaded if each in held]
        trained = [p for each in candidates for p in _trained_by(each, structure)]
        known = [
            each for each in (*trained, *masters, *resumed) if each in structure.local_parameters
        ]
        names = {name for each in known for name in structure.local_parameters[each].names}
        primary = {*optimizers.all_parameters_of(first), *resumed} if first else held.keys()
        return Request(structure, names, primary, {*held, *masters})

    selection = select(ranks, request)
    local_parameters = selection.local_parameters(selection.shapes)
    return selection.request.structure.around(
        {each.parameter for each in local_parameters}
    ), local_parameters
