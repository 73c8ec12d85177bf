"""Builds the programs of tests/native. Run as a module, it builds those that CI needs."""

import functools
import subprocess
from pathlib import Path

import boost_headers

SOURCES = Path(__file__).parent.parent / "native"
ROOT = SOURCES.parent.parent
BUILDS = ROOT / "build"
MUTANTS = BUILDS / "mutants"


def _run(*words):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]


@functools.cache
def program(name, sanitize=""):
    folder = BUILDS / (sanitize.replace(",", "-") or "plain")
    headers = Path(boost_headers.__file__).parent / "include"
    options = [f"-DBOOST_HEADERS={headers}", f"-DSANITIZE={sanitize}", f"-DMUTANTS={MUTANTS}"]
    _run("cmake", "-GNinja", "-S", SOURCES, "-B", folder, *options)
    _run("ninja", "-C", folder, name)
    return folder / name


if __name__ == "__main__":
    parts = "plan", "codec", "layout", "membership", "stream", "protocol"
    for name in ("simulate", "large_island", *(f"{part}_test" for part in parts)):
        program(name)
    program("fuzz", "address,undefined")
    program("session_test", "address,undefined")
    program("session_test", "thread")
