"""Builds and runs the programs of tests/native, which link no torch."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from benchmarks import simulated_ranks
from tests.support.native import MUTANTS, ROOT, SOURCES, program, run

pytestmark = pytest.mark.native

# By name: a source file, a piece of one line, what takes its place, what the simulator says,
# and the scenario in which it does.
PLANTED_BUGS = {
    "the_sum_ignores_weights": (
        "diloco/round_reduction.cpp",
        "static_cast<double>(each.weight) / total",
        "1 / static_cast<double>(contributions.size())",
        "not the outer step on the weighted mean",
        "brief_faults",
    ),
    "the_replay_has_no_momentum": (
        "diloco/update_log.cpp",
        "{header.lr, header.momentum}",
        "{header.lr, 0}",
        "different values of one state|equal states had different digests",
        "brief_faults",
    ),
    "a_fragment_weighs_only_the_last_gap": (
        "diloco/schedule.cpp",
        "counts_.steps - std::exchange(sent_at, counts_.steps)",
        "(sent_at = counts_.steps) - counts_.round_at",
        "weight is not the steps behind its fragment",
        "brief_faults",
    ),
    "an_overlap_lasts_a_step_too_long": (
        "diloco/diloco_schedule.cpp",
        "steps_since_round() >= std::max(",
        "steps_since_round() > std::max(",
        "a round landed late",
        "brief_faults",
    ),
    "a_checkpoint_never_replaces_a_live_state": (
        "membership/state_choice.cpp",
        "return live || !island.offer->other_run;",
        "return live;",
        "a state with less work won",
        "a_checkpoint_comes_after_fresh_islands",
    ),
    "a_split_never_heals": (
        "membership/address_book.cpp",
        "now - entry.probed < period",
        "entry.probed != kNever",
        "stays below a sound copy",
        "a_lone_island_outruns_the_others",
    ),
    "a_download_that_loses_ground_has_no_deadline": (
        "runtime/data_plane.cpp",
        "if (!fruitless && fetcher.losing_ticks() * kTick <= limit) return;",
        "if (!fruitless) return;",
        "neither gets in nor fails",
        "a_joiner_has_a_slow_link",
    ),
}


def simulate(simulator, brief_seeds, random_seeds, scripted_seeds):
    scenarios = run(simulator).split()
    assert {"brief_faults", "random_faults"} < set(scenarios)

    def check(name):
        seeds = random_seeds if name.startswith("random_faults") else scripted_seeds
        seeds = brief_seeds if name == "brief_faults" else seeds
        assert f"{seeds} seeds of {name} passed" in run(simulator, name, 0, seeds)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(check, scenarios))


def test_the_simulator():
    simulate(program("simulate"), 8000, 600, 100)


@pytest.mark.parametrize("name", PLANTED_BUGS)
def test_the_simulator_catches_a_planted_bug(name):
    path, right, wrong, complaint, scenario = PLANTED_BUGS[name]
    source = (ROOT / "csrc" / path).read_text()
    assert source.count(right) == 1, f"{path} has changed, so plant the bug anew"
    MUTANTS.mkdir(parents=True, exist_ok=True)
    (MUTANTS / f"{name}.cpp").write_text(source.replace(right, wrong))
    said = run(program(f"mutant_{name}"), scenario, 0, 500, succeeds=False)
    assert re.search(complaint, said), said


@pytest.mark.parametrize("count", [64, pytest.param(256, marks=pytest.mark.slow)])
def test_many_simulated_islands_commit_rounds(count):
    assert f"{count} islands" in run(program("simulate"), "scale", count)


@pytest.mark.parametrize(
    "name",
    ["plan_test", "tuner_test", "codec_test", "layout_test", "membership_test", "stream_test"],
)
def test_a_part_of_the_core(name):
    run(program(name))


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        (simulated_ranks.llama_70b(), 1024),
        pytest.param(simulated_ranks.experts(20_000), 64, marks=pytest.mark.slow),
    ],
    ids=["70B", "experts"],
)
def test_a_large_model_starts_on_many_simulated_ranks(shapes, size):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    stored = simulated_ranks.post_other_ranks(store.port, shapes, size)
    merged, *_ = simulated_ranks.be_rank_zero(store.port, shapes, size)
    assert len(merged["model"]["parameters"]) == len(shapes)
    core = simulated_ranks.hold_first_round(program("large_island"), merged)
    assert stored < 200 * (len(shapes) + size)
    assert core["view"] < 20 * (len(shapes) + size)
    assert core["note"] < 1000


def test_a_tensor_of_over_four_billion_values_is_tiled():
    run(program("layout_test"), "huge")


def test_messages_frames_and_tilings_are_the_golden_ones():
    run(program("protocol_test"), SOURCES / "golden.txt")


@pytest.mark.parametrize("sanitize", ["address,undefined", "thread"])
def test_islands_under_a_sanitizer(sanitize):
    # Sanitizers of older compilers cannot map their shadow memory into a randomised address space.
    run("setarch", "-R", program("session_test", sanitize))


def test_the_parsers_survive_mutated_input():
    fuzzer = program("fuzz", "address,undefined")
    assert "20000 inputs passed" in run("setarch", "-R", fuzzer, 20_000)


@pytest.mark.slow
def test_plans_and_the_simulator_under_sanitizers():
    run(program("plan_test", "address,undefined"))
    run(program("layout_test", "address,undefined"))
    simulate(program("simulate", "address,undefined"), 1000, 100, 10)
