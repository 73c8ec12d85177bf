"""The command's end of an export from one island of a live run. It needs no torch."""

import contextlib
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from zeroband_ext import _core
from zeroband_ext._export.model_file import Destination, Exported, ModelFile, Spec
from zeroband_ext._export.wire import BLOCK_BYTES, PIN_SECONDS, ExportError, Json, Wire

DIAL_SECONDS = 5
# All ranks send at once, and share this much memory for what is on its way to the file.
BUFFER_BYTES = 64 << 20
SMALLEST_BLOCK_BYTES = 64 << 10

T = TypeVar("T")
Box = tuple[tuple[int, ...], tuple[int, ...]]


def _is_within(offset: Sequence[int], size: Sequence[int], shape: Sequence[int]) -> bool:
    return len(offset) == len(size) == len(shape) and all(
        0 <= at <= at + count <= whole for at, count, whole in zip(offset, size, shape, strict=True)
    )


def _plan(inventories: Sequence[Json]) -> tuple[dict[str, Spec], list[list[int]]]:
    """The file's tensors, and the pieces that each rank is to send. Replicas share the work."""
    specs: dict[str, Spec] = {}
    holders: dict[tuple[tuple[str, ...], Box], list[tuple[int, int]]] = defaultdict(list)
    for rank, inventory in enumerate(inventories):
        for index, piece in enumerate(inventory["pieces"]):
            spec = Spec(piece["dtype"], piece["itemsize"], tuple(piece["shape"]))
            box = tuple(piece["offset"]), tuple(piece["size"])
            for name in piece["names"]:
                if specs.setdefault(name, spec) != spec or not _is_within(*box, spec.shape):
                    raise ExportError(f"its ranks disagree on the shape or dtype of {name}", True)
            holders[tuple(piece["names"]), box].append((rank, index))
    wanted: list[list[int]] = [[] for _ in inventories]
    loads: Counter[int] = Counter()
    boxes: dict[str, set[Box]] = defaultdict(set)
    for (names, box), found in holders.items():
        rank, index = min(found, key=lambda each: loads[each[0]])
        wanted[rank].append(index)
        loads[rank] += math.prod(box[1])
        for name in names:
            boxes[name].add(box)
    for name in sorted({name for inventory in inventories for name in inventory["names"]}):
        values = sum(math.prod(size) for _, size in boxes[name])
        if name not in specs or values != math.prod(specs[name].shape):
            raise ExportError(f"its ranks' parts of {name} do not make up the tensor", True)
    return specs, wanted


class IslandExport:
    """`island` is an `IslandView`. `is_there` turns false once the island has left the run."""

    def __init__(
        self,
        island: Json,
        relays: Sequence[str],
        access: _core.Access,
        seconds: float,
        is_there: Callable[[], bool],
    ) -> None:
        self._island, self._relays, self._access = island, relays, access
        self._seconds, self._is_there = seconds, is_there
        self._ranks = range(len(island["addresses"]))
        self._failed = threading.Event()
        self._wires: dict[int, Wire] = {}

    def _is_wanted(self) -> bool:
        return not self._failed.is_set() and self._is_there()

    def _on_each_rank(self, task: Callable[[int], T]) -> list[T]:
        """Raises the first error, and has the other ranks give up."""
        with ThreadPoolExecutor(len(self._ranks)) as pool:
            futures = [pool.submit(task, rank) for rank in self._ranks]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self._failed.set()
                raise
        return [future.result() for future in futures]

    def _connect(self, rank: int, stop: int) -> Json:
        """Returns the rank's inventory."""
        direct, errors = self._island["addresses"][rank], []
        for address in filter(None, (direct, *(f"via {relay}" for relay in self._relays))):
            if not self._is_wanted():
                break
            try:
                stream = _core.dial_for_export(
                    address, self._island["id"], rank, self._access, DIAL_SECONDS
                )
                wire = self._wires[rank] = Wire(stream, self._seconds, self._is_wanted)
                wire.send(stop=stop)
                wire.receive(PIN_SECONDS)  # Only this shows that the right rank has answered.
            except ConnectionError as error:
                errors.append(f"{address}: {error}")
                continue
            return wire.receive()
        raise ConnectionError(f"its rank {rank} cannot be reached ({'; '.join(errors[:3])})")

    def _pin(self, rank: int, pieces: list[int]) -> int:
        self._wires[rank].send(pieces=pieces)
        return int(self._wires[rank].receive()["changes"])

    def _copy(self, rank: int, changes: int) -> Json:
        self._wires[rank].send(changes=changes)
        return self._wires[rank].receive()

    def _fetch(self, rank: int, pieces: Sequence[Json], file: ModelFile) -> None:
        wire, share = self._wires[rank], BUFFER_BYTES // len(self._ranks)
        buffer = memoryview(bytearray(min(max(share, SMALLEST_BLOCK_BYTES), BLOCK_BYTES)))

        def blocks(left: int) -> Iterator[memoryview]:
            while left:
                wire.read(block := buffer[:left])
                left -= len(block)
                yield block

        for piece in pieces:
            nbytes = piece["itemsize"] * math.prod(piece["size"])
            file.fill(piece["names"], piece["offset"], piece["size"], blocks(nbytes))
            wire.receive()

    def _close(self) -> None:
        for wire in self._wires.values():
            wire.close()

    def run(self, destination: Destination, stop: int) -> Exported:
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            inventories = self._on_each_rank(lambda rank: self._connect(rank, stop))
            specs, wanted = _plan(inventories)
            file = stack.enter_context(destination.writing(specs))
            changes = max(self._on_each_rank(lambda rank: self._pin(rank, wanted[rank])))
            first, *others = self._on_each_rank(lambda rank: self._copy(rank, changes))
            if any(each != first for each in others):
                raise ExportError("its ranks have copied different states")
            pieces = [[inventories[r]["pieces"][i] for i in wanted[r]] for r in self._ranks]
            self._on_each_rank(lambda rank: self._fetch(rank, pieces[rank], file))
        notes = dict.fromkeys(note for each in inventories for note in each["notes"])
        origin = f"round {first['round']}, step {first['step']}, from {self._island['name']}"
        return Exported(len(specs), file.nbytes, origin, list(notes))
