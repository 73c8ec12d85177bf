"""What no round carries, and islands must nevertheless have in common from the start.

That is a module's constant attributes, such as a random projection; a separate frozen module, such
as an encoder; and the order of the tensors that are matched by position.
"""

import weakref
from collections.abc import Collection, Sequence

from torch import Tensor, nn

from zeroband_ext._config.log import log, printable
from zeroband_ext._model import models, samples
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training.coverage import follow, stored
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.notes import differing, said_in
from zeroband_ext._training.structure import BARE_MARK, Structure

DIFFERS = (
    "%s never changes, differs between the islands, and is in no round, so one set of weights may "
    "mean other things on each. Seed or load it alike everywhere"
)
OTHER_ORDER = (
    "the islands have the same tensors outside any module, but in another order, so rounds mix "
    "tensor {} with another layer. Give them to the optimizer in a fixed order, not that of a set"
)


def _digests(tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    """Coarse, as two kinds of device may compute one table with other last bits."""
    rows = samples.take(tensors.values()).bfloat16().tolist()
    return {
        n: [t.numel(), identify(row)] for (n, t), row in zip(tensors.items(), rows, strict=True)
    }


def _weights_of(module: nn.Module) -> list[LocalParameter]:
    named = models.names_in(module).items()
    return [LocalParameter(p, name, []) for p, name in named if not nn.parameter.is_lazy(p)]


def _constants_in(roots: Sequence[nn.Module], others: Sequence[nn.Module]) -> dict[str, Tensor]:
    found = {
        f"the attribute {models.join(path, key)}": value
        for root in roots
        for path, module in models.walk(root, "", set())
        for key, value in vars(module).items()
        if type(value) is Tensor and not value.requires_grad
    }
    for module in others:
        for first in _weights_of(module)[:1]:
            found[f"{first.name} of a separate {type(module).__name__}"] = stored(first)
    return found


def _is_separate(
    module: nn.Module, structure: Structure, trained: Collection[LocalParameter]
) -> bool:
    """A copy of the model is not: it differs wherever the first weights do."""
    own = _weights_of(module)
    if not own or any(each.parameter in structure.parameters for each in own):
        return False
    return not follow(own, samples.take(map(stored, own)), trained)


class Constants:
    def __init__(self, structure: Structure, trained: Collection[LocalParameter]) -> None:
        """Before the island joins, while its weights are still its own."""
        roots = models.outermost(models.live_instances(nn.Module, collect=False))
        others = [each for each in roots if _is_separate(each, structure, trained)]
        kinds = [type(each) for each in others]
        others = [each for each in others if kinds.count(type(each)) == 1]  # Or names would clash.
        self._others = [weakref.ref(each) for each in others]
        self._digests = _digests(_constants_in(structure.modules, others))
        bare = (h for h in structure.local_parameters.values() if h.name.startswith(BARE_MARK))
        self._bare = _digests({each.name: stored(each) for each in bare})
        self._proven = False

    def note(self, structure: Structure) -> Json:
        """What has changed by the first round is a cache, an activation or an average."""
        if self._digests and not self._proven:
            others = [module for each in self._others if (module := each()) is not None]
            now, self._proven = _digests(_constants_in(structure.modules, others)), True
            self._digests = {n: own for n, own in self._digests.items() if now.get(n) == own}
        said = {"constants": self._digests, "bare": self._bare}
        return {key: value for key, value in said.items() if value}

    def compare(self, outcome: Json, session: Session) -> None:
        if names := sorted(differing(outcome, "constants") & self._digests.keys()):
            self._digests = {}
            log.warning(DIFFERS, printable(names[0]))
        own, self._bare = self._bare, {}
        for theirs in said_in(outcome, "bare") if own else ():
            if theirs != own and sorted(theirs.values()) == sorted(own.values()):
                session.fault(OTHER_ORDER.format(next(n for n in own if theirs.get(n) != own[n])))
