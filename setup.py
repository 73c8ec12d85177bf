"""Builds the torch-free core, and ships the sources from which the torch layer is built later."""

import hashlib
import importlib.util
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

CSRC = Path("csrc")
HEADERS = sorted(CSRC.glob("*/*.h"))
TORCH_SOURCES = sorted(CSRC.glob("torch/*.cpp"))
CORE_SOURCES = sorted(set(CSRC.glob("*/*.cpp")) - set(TORCH_SOURCES))
# Contraction would make results depend on the CPU.
FLAGS = ["-std=c++20", "-fPIC", "-pthread", "-ffp-contract=off", "-DNDEBUG"]
# The torch layer is built later from these headers, and checks that they are still the core's.
HEADERS_HASH = hashlib.sha256(b"".join(each.read_bytes() for each in HEADERS)).hexdigest()
# By folder. Code that is slow to compile and seldom runs is optimised less.
TUNING = {
    "kernels": ["-O3"],
    "codec": ["-O3"],
    "protocol": ["-O1"],
    "python": [
        *("-O1", "-fvisibility-inlines-hidden", "-Wno-attributes"),
        f'-DZEROBAND_HEADERS_HASH="{HEADERS_HASH}"',
    ],
}
# Its <linux/tcp.h> clashes with the <netinet/tcp.h> that the rest of its folder includes.
COMPILED_APART = [CSRC / "transport" / "socket.cpp"]
HEADER_PACKAGES = {"boost_headers": "boost-headers>=1.85,<2", "pybind11": "pybind11>=2.12"}
PREREQUISITES = [
    (
        "#include <ranges>\n#include <bit>\nint one = std::bit_cast<int>(1U);",
        "a C++20 compiler (GCC 11 or newer): `apt install g++` or `dnf install gcc-c++`",
    ),
    (
        "#include <Python.h>",
        "Python's headers: `apt install python3-dev` or `dnf install python3-devel`",
    ),
    (
        "#include <openssl/ssl.h>\nstatic_assert(OPENSSL_VERSION_MAJOR >= 3);",
        "OpenSSL 3 and its headers: `apt install libssl-dev` or `dnf install openssl-devel`",
    ),
]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def check_prerequisites(flags: list[str]) -> None:
    for source, needed in PREREQUISITES:
        command = [*compiler(), *flags, "-fsyntax-only", "-x", "c++", "-"]
        if (
            shutil.which(command[0]) is None
            or subprocess.run(command, input=source, text=True).returncode != 0
        ):
            raise SystemExit(f"zeroband-ext needs {needed}")


def headers_of(module: str, scratch: Path) -> Path:
    """Finds a header-only build requirement. Without build isolation, pip has not fetched it."""
    spec = importlib.util.find_spec(module)
    if spec is not None and spec.origin is not None:
        return Path(spec.origin).parent / "include"
    requirement = HEADER_PACKAGES[module]
    if not (scratch / module).exists():
        print(f"fetching {requirement} for this build only")
        fetch = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(scratch)]
        if subprocess.run([*fetch, requirement]).returncode != 0:
            raise SystemExit(f"zeroband-ext needs headers to build: `pip install '{requirement}'`")
    return scratch / module / "include"


def translation_units(scratch: Path) -> list[tuple[Path, list[str]]]:
    """With their flags. A folder's files share large headers, so they compile faster as one."""
    units = [(source, ["-O2"]) for source in COMPILED_APART]
    together = [source for source in CORE_SOURCES if source not in COMPILED_APART]
    for folder, sources in itertools.groupby(together, lambda source: source.parent.name):
        unit = scratch / f"{folder}.cpp"
        unit.write_text("".join(f'#include "{folder}/{each.name}"\n' for each in sources))
        units.append((unit, TUNING.get(folder, ["-O2"])))
    return units


class BuildCore(build_ext):
    def build_extension(self, ext: Extension) -> None:
        scratch = Path(self.build_temp)
        scratch.mkdir(parents=True, exist_ok=True)
        flags = [*FLAGS, f"-I{CSRC}", "-isystem", sysconfig.get_paths()["include"]]
        flags += shlex.split(os.environ.get("CXXFLAGS", ""))
        check_prerequisites(flags)
        for module in HEADER_PACKAGES:
            flags += ["-isystem", str(headers_of(module, scratch / "headers"))]

        def compile_one(unit: tuple[Path, list[str]]) -> str:
            source, tuning = unit
            target = scratch / f"{source.stem}.o"
            command = [*compiler(), *tuning, *flags, "-c", str(source), "-o", str(target)]
            subprocess.run(command, check=True)
            return str(target)

        jobs = int(os.environ.get("MAX_JOBS", min(len(os.sched_getaffinity(0)), 8)))
        with ThreadPoolExecutor(jobs) as pool:
            objects = list(pool.map(compile_one, translation_units(scratch)))
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        libraries = [*shlex.split(os.environ.get("LDFLAGS", "")), "-lssl", "-lcrypto"]
        link = [*compiler(), "-shared", "-pthread", *objects, *libraries, "-o", str(output)]
        subprocess.run(link, check=True)


class BuildPython(build_py):
    def run(self) -> None:
        super().run()
        for source in [*HEADERS, *TORCH_SOURCES]:
            target = Path(self.build_lib, "zeroband_ext", source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


setup(
    ext_modules=[Extension("zeroband_ext._core", [str(path) for path in CORE_SOURCES])],
    cmdclass={"build_ext": BuildCore, "build_py": BuildPython},
)
