"""Tensors that a module keeps as plain attributes, such as a random projection.

No checkpoint has them and no round carries them. If they never change and differ between islands,
the islands compute different functions from the same weights.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from zeroband_ext._island import Json
from zeroband_ext._log import log, printable
from zeroband_ext._training import models, samples
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.notes import differing

FEWEST_VALUES = 8


def _digests(roots: Sequence[nn.Module]) -> dict[str, list[int]]:
    """Coarse, as two kinds of device may compute one table with other last bits."""
    found = {
        models.join(path, key): value
        for root in roots
        for path, module in models.walk(root, "", set())
        for key, value in vars(module).items()
        if type(value) is Tensor and not value.requires_grad and value.numel() >= FEWEST_VALUES
    }
    rows = samples.take(found.values()).bfloat16().tolist()
    return {n: [t.numel(), identify(row)] for (n, t), row in zip(found.items(), rows, strict=True)}


class Constants:
    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._digests = _digests(roots)
        self._proven = False

    def note(self, roots: Sequence[nn.Module]) -> Json:
        """Those that have changed by the first round are caches or activations."""
        if self._digests and not self._proven:
            now, self._proven = _digests(roots), True
            self._digests = {
                name: own for name, own in self._digests.items() if now.get(name) == own
            }
        return {"constants": self._digests} if self._digests else {}

    def compare(self, outcome: Json) -> None:
        if names := sorted(differing(outcome, "constants") & self._digests.keys()):
            self._digests = {}
            log.warning(
                "the tensor %s is a plain attribute of the model, and differs between the islands, "
                "so one set of weights may mean other things on each. Seed it alike everywhere, or "
                "register it as a buffer and set ZEROBAND_BUFFERS=shared",
                printable(", ".join(names[:3])),
            )
