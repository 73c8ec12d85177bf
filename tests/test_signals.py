"""A checkpoint that a signal handler saves is whole, wherever in a round the signal comes."""

import faulthandler
import os
import signal
import sys

import pytest
import torch

from tests.support import toy
from tests.support.cluster import together
from tests.support.script import Script
from zeroband_ext._training import record, signals


def _signal_at_every_line(script, steps):
    """Returns what a signal handler sees each time: the weights and their outer state."""
    seen, weight = [], script.model.head.weight

    def save(*_):
        sys.settrace(None)
        entry = script.optimizer.state_dict()["state"][len(list(script.model.parameters())) - 2]
        header = record.decode(entry[record.HEADER])
        seen.append((header, entry[record.ANCHOR].clone(), weight.detach().clone()))
        sys.settrace(trace)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith("_training/diloco.py"):
            return None
        os.kill(os.getpid(), signal.SIGUSR1)
        return trace

    signal.signal(signal.SIGUSR1, save)
    sys.settrace(trace)
    try:
        for _ in range(steps):
            script.step()
    finally:
        sys.settrace(None)
    return seen


def test_a_save_from_a_signal_handler_is_never_torn(cluster):
    islands = cluster.islands("ab")
    together(islands, Script.join)
    together(islands, Script.train, 2)
    start = toy.model().head.weight.detach()
    for seen in together(islands, _signal_at_every_line, 1):
        own, shared = seen[0][2], seen[-1][2]
        assert not torch.equal(own, shared) and len(seen) > 20
        assert {(each.round, each.flying) for each, *_ in seen} == {(0, 0), (0, 1), (1, 0)}
        for header, anchor, weights in seen:
            expected = (shared, shared) if header.round == 1 else (start, own)
            toy.assert_identical(expected, (anchor, weights))


def test_a_deferred_handler_runs_once_the_block_is_over_even_if_that_raises():
    calls = []

    def handler(number, _):
        calls.append(number)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(KeyError), signals.deferred():
            signal.raise_signal(signal.SIGUSR1)
            calls.append("block")
            raise KeyError
        assert calls == ["block", signal.SIGUSR1] and signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_that_was_installed_from_c_is_kept(tmp_path):
    calls = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: calls.append(number))
    with (tmp_path / "stacks").open("w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        try:
            with signals.deferred():
                signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, before)
    assert calls == [signal.SIGUSR1] * 2
    assert (tmp_path / "stacks").read_text().count("most recent call first") == 2
