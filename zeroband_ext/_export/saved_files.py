"""Lists the tensors of a checkpoint, in whatever files it has, and reads them one at a time."""

import contextlib
import functools
import io
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._export import inert_pickle
from zeroband_ext._model.local_parameters import is_dtensor, is_wrapper, local_of
from zeroband_ext._torch import compat, private

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
ZIP_MAGIC = b"PK\x03\x04"
DCP_MARKS = (".metadata", ".zeroband-claim")
DEEPEST = 32
# Under this key DeepSpeed lists the parameters of each group. They are listed as empty tensors.
SHAPES = "param_shapes"

# A file's name without its numbers, and then the keys that lead to a tensor in it.
Key = tuple[str, ...]


class Part(NamedTuple):
    file: Path
    offset: tuple[int, ...]
    size: tuple[int, ...]
    load: Callable[[], Tensor]


@dataclass(eq=False)
class Saved:
    """One tensor. Each rank's file may have a part of it, or all of it again."""

    key: Key
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[Part] = field(default_factory=list)

    def load_parts(self) -> list[Tensor]:
        return [_load(part) for part in self.parts]

    def load(self) -> Tensor:
        boxes: dict[tuple[Any, ...], tuple[Part, Tensor]] = {}
        for part in self.parts:
            values = _load(part)
            first, seen = boxes.setdefault((part.offset, part.size), (part, values))
            if seen is not values and not torch.equal(_bits(seen), _bits(values)):
                raise ValueError(
                    f"{first.file} and {part.file} each have their own {self.name}, as when a "
                    "folder holds several checkpoints; name one of them"
                )
        if sum(math.prod(size) for _, size in boxes) != math.prod(self.shape):
            raise ValueError(
                f"{self.parts[0].file} has only one rank's part of {self.name}; name the folder "
                "that has every rank's file"
            )
        if len(boxes) == 1:
            return seen
        whole = torch.empty(self.shape, dtype=self.dtype)
        for part, values in boxes.values():
            spans = zip(part.offset, part.size, strict=True)
            whole[tuple(slice(at, at + count) for at, count in spans)] = values
        return whole

    @property
    def name(self) -> str:
        return ".".join(self.key[1:])


def _load(part: Part) -> Tensor:
    with damage_in(part.file):
        return part.load()


def _bits(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


@contextlib.contextmanager
def damage_in(file: Path) -> Iterator[None]:
    """Readers raise all kinds of error for a damaged file, and DCP's is not even an Exception."""
    try:
        yield
    except inert_pickle.UnknownTensorError as error:
        raise ValueError(
            f"{file} has tensors of the class {error}, which cannot be read outside their job. "
            "Save with torch.distributed.checkpoint, or export the live run"
        ) from None
    except (Exception, dcp.CheckpointException) as error:
        failures = error.failures.values() if isinstance(error, dcp.CheckpointException) else ()
        inner = next((each for each, _ in failures), error)
        if isinstance(inner, OSError) and inner.filename:
            raise ValueError(f"cannot read {inner.filename}: {inner.strerror}") from None
        cause = (str(inner).strip().splitlines() or [type(inner).__name__])[0]
        raise ValueError(f"{file} is damaged, or was not saved to its end: {cause}") from None


def _check_zip(source: Path | IO[bytes]) -> None:
    """torch writes a CRC for each tensor, but does not test it when it loads."""
    with zipfile.ZipFile(source) as archive:
        was_computed = any(each.CRC for each in archive.infolist())
        if was_computed and (member := archive.testzip()):
            raise ValueError(f"its record {member} does not match its checksum")


def _tensors_in(value: Any, key: Key) -> Iterator[tuple[Key, Tensor]]:
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, torch.Size) and key[:1] == (SHAPES,):
        yield key, torch.empty(value, dtype=torch.bool, device="meta")
    elif isinstance(value, Mapping | list | tuple) and len(key) < DEEPEST:
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(inner, (*key, str(name)))


def _copy_of_mapped(tensor: Tensor) -> Tensor:
    """Pages of the file that have been read would otherwise stay in this process."""
    if is_wrapper(tensor):
        return tensor.dequantize().contiguous()
    copy = tensor.to_dense().clone(memory_format=torch.contiguous_format)
    if tensor.layout == torch.strided and tensor.is_contiguous():
        _core.release_zeros(tensor.data_ptr(), tensor.nbytes)
    return copy


Found = Iterator[tuple[Key, tuple[int, ...], torch.dtype, Part]]


def _read_torch_save(file: Path) -> Found:
    compat.require("file_exports")
    with damage_in(file), file.open("rb") as opened:
        is_zip = opened.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    if not is_zip:
        raise ValueError(
            f"{file} is damaged, or is no checkpoint: it does not begin as those of torch.save do. "
            "One in the format from before torch 1.6 must be loaded and saved again"
        )
    with damage_in(file), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _check_zip(file)
        loaded = torch.load(file, "cpu", inert_pickle, weights_only=False, mmap=True)
    for key, tensor in _tensors_in(loaded, ()):
        shape = tuple(tensor.shape)
        box = private.local_box(tensor) if is_dtensor(tensor) else ((0,) * len(shape), shape)
        load = functools.partial(_copy_of_mapped, local_of(tensor))
        yield key, shape, tensor.dtype, Part(file, *box, load)


def _read_safetensors(file: Path) -> Found:
    def load(name: str) -> Tensor:
        with safetensors.safe_open(file, "pt") as again:
            tensor: Tensor = again.get_tensor(name).clone()
        return tensor

    with damage_in(file), safetensors.safe_open(file, "pt") as opened:
        mapped = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    for name, tensor in mapped.items():
        shape = tuple(tensor.shape)
        part = Part(file, (0,) * len(shape), shape, functools.partial(load, name))
        yield (name,), shape, tensor.dtype, part


def _check_dcp(folder: Path, metadata: dcp.Metadata) -> None:
    """Each of its chunks is a file of torch.save, unless it has been compressed."""
    for place in metadata.storage_data.values():
        with damage_in(file := folder / place.relative_path), file.open("rb") as opened:
            opened.seek(place.offset)
            if len(chunk := opened.read(place.length)) < place.length:
                raise ValueError("it is too short")
            if chunk.startswith(ZIP_MAGIC):
                _check_zip(io.BytesIO(chunk))


def _read_dcp(folder: Path) -> Found:
    reader = dcp.FileSystemReader(folder)
    with damage_in(folder / DCP_MARKS[0]):
        metadata = reader.read_metadata()  # In a shared folder, that chooses an island's.
        paths = metadata.planner_data or {}
    _check_dcp(Path(reader.path), metadata)
    reader.set_up_storage_reader(metadata, True)

    def load(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        planner, wanted = dcp.DefaultLoadPlanner(False), {name: torch.empty(shape, dtype=dtype)}
        planner.set_up_planner(wanted, metadata, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return wanted[name]

    for name, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            shape, dtype = tuple(entry.size), entry.properties.dtype
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(shape):
                raise ValueError(f"{folder} has only a part of {name}")
            whole = functools.partial(load, name, shape, dtype)
            key = tuple(map(str, paths.get(name, (name,))))
            yield key, shape, dtype, Part(folder, (0,) * len(shape), shape, whole)


def _is_dcp(path: Path) -> bool:
    return path.is_dir() and any((path / mark).exists() for mark in DCP_MARKS)


def files_of(source: Path) -> list[Path]:
    """A Distributed Checkpoint's folder counts as one."""
    if source.is_file() and (source.name == DCP_MARKS[0] or source.suffix == ".distcp"):
        return [source.parent]
    if source.is_file() or _is_dcp(source):
        return [source]
    inside = sorted(source.iterdir())
    if any(each.suffix == ".distcp" for each in inside):
        raise ValueError(
            f"{source} lacks its .metadata file, as when a save has not run to its end"
        )
    found = [p for p in inside if _is_dcp(p) or (p.is_file() and p.suffix in SUFFIXES)]
    if not found:
        folders = [each.name for each in inside if each.is_dir()]
        raise ValueError(
            f"{source} holds no checkpoint: no .metadata, and no file that ends in "
            f"{', '.join(SUFFIXES)}"
            + (f". Name a folder in it, such as {folders[-1]}" if folders else "")
        )
    return found


def read(files: list[Path]) -> dict[Key, Saved]:
    tensors: dict[Key, Saved] = {}
    for file in files:
        reader = _read_safetensors if file.suffix == ".safetensors" else _read_torch_save
        label = re.sub(r"[0-9]+", "", file.stem)
        for inner, shape, dtype, part in (_read_dcp if file.is_dir() else reader)(file):
            key = (label, *inner)
            tensors.setdefault(key, Saved(key, shape, dtype)).parts.append(part)
    return tensors
