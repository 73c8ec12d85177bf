"""Builds and runs the programs of tests/native, which need no torch."""

import functools
import subprocess
from pathlib import Path

import boost_headers
import pytest

pytestmark = pytest.mark.native

SOURCES = Path(__file__).parent / "native"
BUILDS = SOURCES.parent.parent / "build"


def run(*words):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


@functools.cache
def program(name, sanitize=""):
    folder = BUILDS / (sanitize.replace(",", "-") or "plain")
    headers = Path(boost_headers.__file__).parent / "include"
    options = [f"-DBOOST_HEADERS={headers}", f"-DSANITIZE={sanitize}"]
    run("cmake", "-GNinja", "-S", SOURCES, "-B", folder, *options)
    run("ninja", "-C", folder, name)
    return folder / name


def simulate(simulator, random_seeds, scripted_seeds):
    scenarios = run(simulator).split()
    assert "random_faults" in scenarios and len(scenarios) > 1
    for name in scenarios:
        seeds = random_seeds if name.startswith("random_faults") else scripted_seeds
        assert f"{seeds} seeds of {name} passed" in run(simulator, name, 0, seeds)


def test_the_simulator():
    simulate(program("simulate"), 3000, 300)


@pytest.mark.parametrize("count", [64, pytest.param(256, marks=pytest.mark.slow)])
def test_many_simulated_islands_commit_rounds(count):
    assert f"{count} islands" in run(program("simulate"), "scale", count)


def test_plans():
    run(program("plan_test"))


@pytest.mark.parametrize("sanitize", ["address,undefined", "thread"])
def test_islands_under_a_sanitizer(sanitize):
    # Sanitizers of older compilers cannot map their shadow memory into a randomised address space.
    run("setarch", "-R", program("island_test", sanitize))


def test_the_parsers_survive_mutated_input():
    fuzzer = program("fuzz", "address,undefined")
    assert "20000 inputs passed" in run("setarch", "-R", fuzzer, 20_000)


@pytest.mark.slow
def test_plans_and_the_simulator_under_sanitizers():
    run(program("plan_test", "address,undefined"))
    simulate(program("simulate", "address,undefined"), 200, 20)
