"""Lays a model out on many FSDP2 ranks that have no tensors, through a real TCPStore.

One process posts the description of each rank but the first. Another is rank 0, and is measured.
The core then takes the layout through a join and a round, in tests/native/large_island.cpp.
"""

import contextlib
import functools
import importlib
import importlib.util
import json
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

Shapes = dict[str, tuple[int, ...]]

SECONDS = 120
BY_RULE = importlib.util.find_spec("zeroband_ext._training.rules") is not None


def llama_70b() -> Shapes:
    wide, inner, narrow, vocabulary = 8192, 28672, 1024, 128256
    layer = {
        **{f"self_attn.{name}_proj": (wide, wide) for name in "qo"},
        **{f"self_attn.{name}_proj": (narrow, wide) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, wide) for name in ("gate", "up")},
        "mlp.down_proj": (wide, inner),
        **{f"{name}_layernorm": (wide,) for name in ("input", "post_attention")},
    }
    shapes = {f"model.layers.{n}.{name}": s for n in range(80) for name, s in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, wide))
    return {f"{name}.weight": shape for name, shape in {**shapes, "model.norm": (wide,)}.items()}


def experts(count: int) -> Shapes:
    """A mixture with a tensor for each expert."""
    shapes = [(1408, 2048), (2048, 1408)]
    return {f"layers.{n // 512}.experts.{n % 512}.weight": shapes[n % 2] for n in range(count)}


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


@contextlib.contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Fills in the costs at the end. The memory is the rise in this process's peak."""
    costs: dict[str, float] = {}
    Path("/proc/self/clear_refs").write_text("5")
    memory, began, cpu = _resident("VmRSS"), time.perf_counter(), time.process_time()
    yield costs
    costs["seconds"] = time.perf_counter() - began
    costs["CPU seconds"] = time.process_time() - cpu
    costs["MB a rank"] = (_resident("VmHWM") - memory) / 1e6


def _rows_of(shapes: Shapes, rank: int, size: int) -> list[tuple[Any, ...]]:
    @functools.cache
    def box(shape: tuple[int, ...]) -> tuple[Any, ...]:
        step = -(-shape[0] // size)
        rows = min(step, shape[0] - rank * step)
        return ((rank * step, *[0] * len(shape[1:])), (rows, *shape[1:])) if rows > 0 else ()

    return [(name, shape, *own) for name, shape in shapes.items() if (own := box(shape))]


def _agree(store: Any, shapes: Shapes, rank: int, size: int) -> Any:
    layout = importlib.import_module("zeroband_ext._training.layout")
    rows, held = _rows_of(shapes, rank, size), SimpleNamespace(partners=[0], likely_partners=[])
    if not BY_RULE:  # The same step in release 8f27094.
        piece = importlib.import_module("zeroband_ext._training.holdings").Piece
        held.pieces = [piece(*row, 0) for row in rows]
        ranks = importlib.import_module("zeroband_ext._ranks").Ranks(store, rank, size, SECONDS)
        return ranks.agree(
            "", lambda: layout.describe(held, None), lambda all_: layout.merge(all_, 1, [])
        )
    from zeroband_ext._model import grids, local_parameters
    from zeroband_ext._session.ranks import Ranks

    cell = grids.cell_of([SimpleNamespace(dim=0)], (size,), [rank], 1)
    held.shards = [local_parameters.Shard(n, s, at, box, 0, cell) for n, s, at, box in rows]
    return layout.agree(Ranks(store, rank, size, SECONDS), [held], None, 1, 1)


class _PostOnly:
    """Stops a rank when it begins to wait for the decision."""

    def __init__(self, store: dist.Store) -> None:
        self.add, self._store, self.bytes = store.add, store, 0

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)
        self.bytes += len(value)

    def check(self, keys: list[str]) -> bool:
        raise InterruptedError


def post_other_ranks(port: int, shapes: Shapes, size: int) -> int:
    """Returns the bytes that they have stored."""
    store = _PostOnly(dist.TCPStore("127.0.0.1", port))
    for rank in range(1, size):
        with contextlib.suppress(InterruptedError):
            _agree(store, shapes, rank, size)
    return store.bytes


def be_rank_zero(port: int, shapes: Shapes, size: int) -> tuple[Any, dict[str, float]]:
    """Returns the model and layout, and the costs."""
    store = dist.TCPStore("127.0.0.1", port)
    with measured() as costs:
        merged = _agree(store, shapes, 0, size)
    return merged, costs


def hold_first_round(program: Path, merged: Any) -> dict[str, float]:
    """Returns the costs as `measured` names them, and the bytes of the view and of the note."""
    offer = json.dumps({"hello": {"offer": merged}})
    costs: dict[str, float] = json.loads(subprocess.check_output([program], input=offer, text=True))
    return costs
