"""Builds the programs of tests/native. Run as a module, it builds those that CI needs."""

import functools
import subprocess
from pathlib import Path

import boost_headers

SOURCES = Path(__file__).parent.parent / "native"
ROOT = SOURCES.parent.parent
BUILDS = ROOT / "build"
MUTANTS = BUILDS / "mutants"
SECONDS = 900


def run(*words, succeeds=True, seconds=SECONDS):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=seconds)
    assert (done.returncode == 0) == succeeds, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


@functools.cache
def program(name, sanitize="", seconds=SECONDS):
    folder = BUILDS / (sanitize.replace(",", "-") or "plain")
    headers = Path(boost_headers.__file__).parent / "include"
    options = [f"-DBOOST_HEADERS={headers}", f"-DSANITIZE={sanitize}", f"-DMUTANTS={MUTANTS}"]
    run("cmake", "-GNinja", "-S", SOURCES, "-B", folder, *options, seconds=seconds)
    run("ninja", "-C", folder, name, seconds=seconds)
    return folder / name


if __name__ == "__main__":
    build = functools.partial(program, seconds=None)  # In CI it gets only idle time.
    parts = "plan", "codec", "layout", "membership", "stream", "protocol", "tuner"
    for name in ("simulate", "large_island", *(f"{part}_test" for part in parts)):
        build(name)
    build("fuzz", "address,undefined")
    build("session_test", "address,undefined")
    build("session_test", "thread")
