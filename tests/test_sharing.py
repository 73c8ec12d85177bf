"""Replicas on one host share an outer state: what they compute, save, leave behind and survive."""

import ctypes
import mmap
import multiprocessing
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zeroband_ext
from tests.support import checkpointing, layouts, reference, toy
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script
from zeroband_ext._session import network, process_state
from zeroband_ext._training import host_memory, record, sharing

BALLAST = 300_001  # Five chunks, so that three keepers have unequal parts.
CLONE_NEWNS, MS_REC_PRIVATE = 0x20000, 0x44000


def trainer():
    return process_state.current.trainer


def file_of_the_anchor(script):
    address = trainer()._anchor.data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, name = line.split(maxsplit=5)[:6] if "/" in line else [""] * 6
        if span and int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
            return inode, name


def start(cluster, ranks, before=lambda script: None, **settings):
    """Island a has one rank, and b's replicas start from other weights."""
    a, b = (
        cluster.islands(name, count, min_islands=2, **settings)[0]
        for name, count in (("a", 1), ("b", ranks))
    )
    b.do(before)
    a.start(Script.join, ballast=BALLAST)
    b.start(Script.join, layouts.ddp, seed=7, ballast=BALLAST)
    together([a, b], Script.status)
    return a, b


def overlapped_reference(rounds):
    """With an overlap of one step, after one step more than the rounds take."""
    expected = reference.DiLoCo(toy.model(0, BALLAST), "ab")
    for step in range(3 * rounds + 1):
        for name in "ab":
            expected.step(name, step)
        if step % 3 == 2:
            sent = expected.sent()
        elif step % 3 == 0 and step:
            expected.round(dict.fromkeys("ab", 3), sent)
    return expected


@pytest.mark.parametrize("overlap", [0, 1])
def test_replicas_on_two_hosts_keep_one_state_on_each(cluster, overlap):
    def move_rank_one(script):
        if script.rank == 1:
            network.machine = lambda: "another host"

    a, b = start(cluster, 3, move_rank_one, overlap=overlap, codec="int8")
    pending = [each.start(Script.train, 9 + overlap) for each in (a, b)]
    replicas = pending[1].of_each_rank()
    toy.assert_identical(*replicas)
    if overlap:
        overlapped_reference(3).assert_weights_are("b", replicas[0], "int8")
    else:
        toy.assert_identical(pending[0].result(), replicas[0])
        reference.assert_diloco(replicas[0], ["ab"] * 3, "int8")
    files = b.start(file_of_the_anchor).of_each_rank()
    assert files[0] == files[2] != files[1]
    assert not b.warnings


def test_rank_zero_alone_saves_a_round_in_flight_of_which_it_staged_half(cluster):
    islands = start(cluster, 2, overlap=2)
    together(islands, Script.train, 6)
    together(islands, checkpointing.save, checkpointing.Pickled(), cluster.folder)
    never_stopped = together(islands, Script.train, 5)
    cluster.kill_all()
    a, b = (
        cluster.islands(name, count, min_islands=2, overlap=2)[0]
        for name, count in (("a", 1), ("b", 2))
    )
    a.do(Script.build, seed=9, ballast=BALLAST)
    b.do(Script.build, layouts.ddp, seed=9, ballast=BALLAST)
    together([a, b], checkpointing.resume, checkpointing.Pickled(), cluster.folder, 6)
    toy.assert_identical(never_stopped, together([a, b], Script.train, 5))


def test_the_state_is_in_no_file_system_and_a_fork_gets_no_copy(cluster):
    def shrink_shm(script):
        libc = ctypes.CDLL(None)
        return libc.unshare(CLONE_NEWNS) == 0 and not (
            libc.mount(None, b"/", None, MS_REC_PRIVATE, None)
            or libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=64k")
        )

    def fork(script):
        def child(pipe):
            while pipe.recv():
                try:
                    saved = script.optimizer.state_dict()["state"][0][record.ANCHOR].sum().item()
                except RuntimeError as error:
                    saved = str(error)
                pipe.send((saved, trainer()._state[0].sum().item()))

        script.pipe, theirs = multiprocessing.Pipe()
        if os.fork() == 0:
            try:
                script.pipe.close()
                child(theirs)
            finally:
                os._exit(0)

    def ask_the_child(script):
        script.pipe.send(True)
        return *script.pipe.recv(), trainer()._anchor.sum().item()

    before = set(os.listdir("/dev/shm"))
    a, b = start(cluster, 2, shrink_shm)
    ballast = together([a, b], Script.train, 3)[0]["ballast"]
    assert re.fullmatch(r"/memfd:zeroband-\w+ \(deleted\)", b.do(file_of_the_anchor)[1])
    b.do(fork)
    saved, seen, first = b.do(ask_the_child)
    assert (saved, seen) == (ballast.sum().item(), first)
    reference.assert_diloco(together([a, b], Script.train, 3)[1], ["ab"] * 2)
    saved, seen, second = b.do(ask_the_child)
    assert seen == second != first
    assert "has changed since this process was forked" in saved
    b.kill()
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "zeroband" in name]


def step_without_gradient_exchange(script):
    """Rank 0 can take it after rank 1 has died."""
    with script.model.no_sync():
        script.step()


def saved_entry(script):
    return script.optimizer.state_dict()["state"][0]


def forbid_writes_to_the_momentum():
    momentum = trainer()._momentum
    first = -(-momentum.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = ctypes.c_size_t(momentum.nbytes - 2 * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(first), size, mmap.PROT_READ) == 0


def hang_at_a_forbidden_write():
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGSEGV, libc.pause)


@pytest.mark.parametrize("when", ["before the outer step", "within it"])
def test_a_save_after_a_sharer_has_died_is_sound_or_has_no_outer_state(cluster, when):
    def land(script):
        assert trainer()._flight.work.wait(30).name == "done"
        trainer().buffers.wait_until_previewed()
        if script.rank == 1 and when == "within it":
            # Its first write to the momentum kills it, once the others have begun theirs.
            forbid_writes_to_the_momentum()
        torch.distributed.barrier()
        if script.rank == 1 and when != "within it":
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            step_without_gradient_exchange(script)
        except RuntimeError as error:
            return str(error), saved_entry(script)
        return "", saved_entry(script)

    a, b = start(cluster, 2, overlap=1)
    together([a, b], Script.train, 3)
    in_flight = b.do(saved_entry)
    [(error, entry)] = b.start(land).of_each_rank([0])
    if when == "within it":
        assert record.decode(entry[record.HEADER]) is None
        assert "has this island's weights, but no outer state" in b.log
    else:
        assert "rank 1 of this island has exited" in error
        assert record.decode(entry[record.HEADER]).flying
        del entry[record.HEADER], in_flight[record.HEADER]
        toy.assert_identical(entry, in_flight)
    a.do(Script.train, 4)
    assert a.contributors() == {1: ["a", "b"], 2: ["a"]}


@pytest.mark.waiting
def test_a_sharer_that_hangs_in_its_step_ends_the_session_before_another_round(cluster):
    def land(script):
        trainer().buffers.wait_until_previewed()
        if script.rank == 1:
            hang_at_a_forbidden_write()
            forbid_writes_to_the_momentum()
        script.step()
        if script.rank == 0:
            status = process_state.current.session.status
            return eventually(lambda: status()["failure"]["text"], "the session to end")

    a, b = start(cluster, 2, overlap=1, round_timeout=8)
    together([a, b], Script.train, 3)
    assert "hung during its part of an outer step" in b.start(land).of_each_rank([0])[0]


def test_a_fork_straight_after_an_overlapped_round_can_save(cluster):
    def land_and_fork(script):
        ours, theirs = multiprocessing.Pipe()
        script.step()
        if os.fork() == 0:
            try:
                theirs.send(saved_entry(script)[record.ANCHOR].sum().item())
            finally:
                os._exit(0)
        theirs.close()
        return ours.recv(), saved_entry(script)[record.ANCHOR].sum().item()

    islands = cluster.islands("ab", overlap=1)
    together(islands, Script.join, ballast=10_000_000)  # Its outer step outlasts the call.
    together(islands, Script.train, 3)
    for in_child, in_parent in together(islands, land_and_fork):
        assert in_child == in_parent


def test_replicas_that_would_stage_in_different_dtypes_stop_before_any_round(cluster):
    def step(script):
        if script.rank == 1:
            script.model.module.ballast.data = script.model.module.ballast.data.bfloat16()
        try:
            for _ in range(4):
                script.model.module.head.bias.grad = torch.ones(1)
                script.optimizer.step()
        except RuntimeError as error:
            return str(error)

    a, b = start(cluster, 2, overlap=1)
    errors = b.start(step).of_each_rank()
    assert all(errors)
    assert any("keep a parameter in different dtypes" in each for each in errors)
    a.do(Script.train, 4)
    assert a.contributors() == {1: ["a"]}


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 4.1), (torch.bfloat16, 2.1)])
def test_a_cold_start_sends_no_momentum_and_no_needless_bits(cluster, dtype, most):
    def join(script, seed):
        script.build(seed=seed, ballast=BALLAST, dtype=dtype)
        zeroband_ext.sync()
        script.sync()  # An empty round, after which the donor's count is up to date.
        return script.weights()

    a, b = cluster.islands("ab")
    pending = a.start(join, 0), b.start(join, 1)
    expected = toy.weights_of(toy.model(0, BALLAST).to(dtype))
    toy.assert_identical(expected, *(each.result() for each in pending))
    sent = a.do(lambda _: process_state.current.session.status()["bytes_sent"])
    assert most - 0.1 < sent / BALLAST < most


def test_a_state_that_does_not_fit_is_refused_on_every_rank_with_its_size(cluster):
    def join(script):
        host_memory.available = lambda: 30_000_000
        script.join(layouts.ddp, ballast=3_000_000)

    [island] = cluster.islands("a", 2)
    pending = island.start(join)
    with pytest.raises(RankError, match=r"at least 36 MB of host memory .* and 30 MB is free"):
        pending.result()
    assert not any(succeeded for succeeded, _ in pending._replies)


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/", {}, 5000 * 1024),
        ("0::/job/step", {"job/step/memory": ("max", 7), "job/memory": (900, 300)}, 650),
        ("4:memory:/job", {"memory/job/memory": (800, 300)}, 550),
    ],
)
def test_a_jobs_limit_counts_as_well_as_the_hosts(tmp_path, monkeypatch, line, files, expected):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text(f"9:cpu,cpuacct:/job\n{line}\n")
    (tmp_path / "meminfo").write_text("MemFree:  1 kB\nMemAvailable:  5000 kB\nSwapFree:  0 kB\n")
    old = "memory" in line
    for stem, numbers in files.items():
        (tmp_path / stem).parent.mkdir(parents=True, exist_ok=True)
        names = ("limit_in_bytes", "usage_in_bytes") if old else ("max", "current")
        for name, number in zip(names, numbers, strict=True):
            (tmp_path / f"{stem}.{name}").write_text(f"{number}\n")
        stat = "anon 200\n{0}inactive_file 20\n{0}active_file 30\n".format("total_" if old else "")
        (tmp_path / f"{stem}.stat").write_text(stat)
    monkeypatch.setattr(host_memory, "PROC", tmp_path)
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    assert host_memory.available() == expected


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 9))
def test_sharers_parts_are_even_and_cover_each_value_once(counts, size):
    values = [[(index, at) for at in range(count)] for index, count in enumerate(counts)]
    parts = [
        [
            v
            for index, part in sharing.own_parts(counts, position, size)
            for v in values[index][part]
        ]
        for position in range(size)
    ]
    assert sum(parts, []) == sum(values, [])  # noqa: RUF017
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
