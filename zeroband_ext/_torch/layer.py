"""Builds the C++ that includes torch, for the torch in use, into a cache."""

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from zeroband_ext import _core
from zeroband_ext._config.log import log

PARTS = ("outer_step_op", "global_group")
PACKAGE = Path(__file__).parents[1]
# An installed package carries its sources; a checkout has them beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).parent


class NoCompilerError(RuntimeError):
    pass


def _cache() -> Path:
    if chosen := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(chosen, "zeroband")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zeroband")


def _arguments(part: str) -> list[str]:
    includes = [TORCH / "include", TORCH / "include/torch/csrc/api/include"]
    includes.append(Path(sysconfig.get_paths()["include"]))
    # Older pybind11 shares types only between modules that carry the same tags as torch.
    tags = {
        tag: getattr(torch._C, f"_PYBIND11_{tag}", None)
        for tag in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
    }
    return [
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-fopenmp", "-DNDEBUG"),
        *("-fvisibility=hidden", "-Wno-attributes", "-iquote", str(SOURCES)),
        *(f"-isystem{path}" for path in includes),
        *(f'-DPYBIND11_{tag}="{value}"' for tag, value in tags.items() if value),
        str(SOURCES / "torch" / f"{part}.cpp"),
        _core.__file__,
        *(f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}"),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]


def build(part: str) -> Path:
    """Returns the library for one source file of csrc/torch, building it if need be."""
    arguments = _arguments(part)
    key = hashlib.sha256(repr([torch.__version__, torch.version.git_version, arguments]).encode())
    headers = b"".join(each.read_bytes() for each in sorted(SOURCES.glob("*/*.h")))
    # The layer shares C++ objects with the core, so both must have been given the same headers.
    if hashlib.sha256(headers).hexdigest() != _core.HEADERS_HASH:
        raise RuntimeError(
            f"the headers in {SOURCES} have changed since zeroband's core was built from them; "
            "build it again with `pip install -e .`"
        )
    key.update(headers)
    for source in sorted(SOURCES.glob("torch/*.cpp")):
        key.update(source.read_bytes())
    library = _cache() / key.hexdigest()[:16] / f"{part}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(arguments, library)
    except OSError as error:
        raise RuntimeError(
            f"zeroband cannot build in {library.parent}: {error}; "
            "set TORCH_EXTENSIONS_DIR to a writable folder"
        ) from error
    return library


def _compile(arguments: list[str], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise NoCompilerError(
            f"zeroband must build its layer for torch {torch.__version__} once, and there is no "
            f"{compiler[0]}: `apt install g++` or `dnf install gcc-c++`, then `zeroband doctor`"
        )
    log.warning(
        "building %s for torch %s; this is done once, in under a minute",
        library.stem,
        torch.__version__,
    )
    partial = library.with_suffix(".partial")
    built = subprocess.run([*compiler, *arguments, "-o", partial], capture_output=True, text=True)
    if built.returncode != 0:
        raise RuntimeError(
            f"zeroband could not build {library.stem} for torch {torch.__version__}. It needs "
            f"GCC 11 or newer and Python's headers (python3-dev):\n{built.stderr[-3000:]}"
        )
    partial.replace(library)


@functools.cache
def group_module() -> ModuleType:
    spec = importlib.util.spec_from_file_location("global_group", build("global_group"))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
