"""Writes a safetensors file a block at a time, in any order, and shows it only once it is whole.

The library wants all tensors at once. So it is given zeros that take no memory, and writes the
whole file, which also finds a full disk before anything is fetched. The values then go in place.
"""

import contextlib
import ctypes
import itertools
import json
import math
import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors

from zeroband_ext._config.log import size_text

HEADER_LENGTH_BYTES = 8

Progress = Callable[[int, int], None]  # Gets the bytes that have been written, and of how many.


class Exported(NamedTuple):
    """What the user is told."""

    tensors: int
    nbytes: int
    origin: str
    notes: Sequence[str]


class Spec(NamedTuple):
    dtype: str
    itemsize: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


def _runs(spec: Spec, offset: Sequence[int], size: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The unbroken ranges of a box in its tensor's bytes, as start and length."""
    shape = spec.shape
    strides = [spec.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    cut = max((axis for axis in range(len(shape)) if size[axis] != shape[axis]), default=0)
    first = sum(at * stride for at, stride in zip(offset, strides, strict=True))
    length = spec.itemsize * math.prod(size[cut:])
    for index in itertools.product(*map(range, size[:cut])):
        yield first + sum(at * stride for at, stride in zip(index, strides, strict=False)), length


class ModelFile:
    def __init__(self, path: Path, specs: Mapping[str, Spec], progress: Progress) -> None:
        self.specs = specs
        self.nbytes = sum(each.nbytes for each in specs.values())
        self._progress = progress
        self._written = 0
        self._counting = threading.Lock()  # Several threads write.
        progress(0, self.nbytes)
        self._lay_out(path)
        self._file = path.open("r+b", buffering=0)
        length = int.from_bytes(self._file.read(HEADER_LENGTH_BYTES), "little")
        header = json.loads(self._file.read(length))
        base = HEADER_LENGTH_BYTES + length
        self._starts = {name: base + header[name]["data_offsets"][0] for name in specs}

    def _lay_out(self, path: Path) -> None:
        largest = max((each.nbytes for each in self.specs.values()), default=0)
        zeros = mmap.mmap(-1, largest + 1, flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(zeros))
        tensors = {}
        for name, spec in self.specs.items():
            try:
                tensors[name] = safetensors.TensorSpec(
                    dtype=spec.dtype, shape=list(spec.shape), data_ptr=address, data_len=spec.nbytes
                )
            except safetensors.SafetensorError:
                raise ValueError(f"safetensors cannot hold {name}, which is {spec.dtype}") from None
        try:
            safetensors.serialize_file(tensors, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{error}; the model takes {size_text(self.nbytes)}") from None

    def fill(
        self,
        names: Sequence[str],
        offset: Sequence[int],
        size: Sequence[int],
        blocks: Iterator[memoryview],
    ) -> None:
        """Writes one box of a tensor, whose bytes come in blocks, under each of its names."""
        if math.prod(size) == 0:
            return
        block = memoryview(b"")
        for start, length in _runs(self.specs[names[0]], offset, size):
            while length:
                if not block:
                    block = next(blocks)
                    self._count(len(block) * len(names))
                part, block = block[:length], block[length:]
                for name in names:
                    self._write(part, self._starts[name] + start)
                start, length = start + len(part), length - len(part)

    def _write(self, data: memoryview, position: int) -> None:
        while data:
            count = os.pwrite(self._file.fileno(), data, position)
            data, position = data[count:], position + count

    def _count(self, count: int) -> None:
        with self._counting:
            self._written += count
            self._progress(self._written, self.nbytes)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Destination:
    """A path that is known to be writable. It gets the model whole, or stays as it is."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self.path = path
        self._target = path.resolve()  # A link is followed, and not replaced.
        self._progress = progress
        if self._target.is_dir():
            raise ValueError(f"{path} is a folder; name a file, such as {path}/model.safetensors")
        if self._target.exists() and not self._target.is_file():
            raise ValueError(f"{path} is not a regular file")
        if not self._target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {self._target.parent}")
        with self._scratch():
            pass

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Beside the target, so that a rename gets there."""
        try:
            with tempfile.TemporaryDirectory(prefix=".zeroband-", dir=self._target.parent) as made:
                yield Path(made, "partial")
        except ConnectionError:
            raise
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror or error}") from None

    @contextlib.contextmanager
    def writing(self, specs: Mapping[str, Spec]) -> Iterator[ModelFile]:
        with self._scratch() as partial:
            partial.touch()
            mode = partial.stat().st_mode  # The library's file is for its owner alone.
            with contextlib.closing(ModelFile(partial, specs, self._progress)) as file:
                yield file
                file.sync()
            partial.chmod(mode)
            partial.replace(self._target)
            folder = os.open(self._target.parent, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Not every file system can.
                os.fsync(folder)
            os.close(folder)
