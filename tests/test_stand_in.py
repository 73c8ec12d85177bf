"""The stand-in accelerator itself: each race must show, and the wait that mends it must do so."""

import threading

import pytest
import torch

from tests.support import stand_in
from tests.support.stand_in import Counts

ONES, TWOS = [1.0] * 4, [2.0] * 4


def in_a_rank(body):
    """Makes a test of a function of the device."""

    def test(cluster):
        cluster.launch("a").do(lambda _: body(stand_in.install()))

    return test


def ready_ones(device):
    ones = torch.ones(4, device=device)
    torch.accelerator.synchronize()
    return ones


def pinned_ones():
    return torch.ones(4).pin_memory()


def side_reads_before_default_writes(device, default, side, mended):
    values = ready_ones(device).add_(1)
    if mended:
        side.wait_stream(default)
    with side:
        return values.tolist() == TWOS


def default_reads_before_side_writes(device, default, side, mended):
    values = ready_ones(device)
    with side:
        values.add_(1)
    if mended:
        default.wait_stream(side)
    return values.tolist() == TWOS


def default_overwrites_what_side_reads(device, default, side, mended):
    values = ready_ones(device)
    with side:
        host = values.to("cpu", non_blocking=True)
    if mended:
        default.wait_event(side.record_event())
    values.add_(1)
    side.synchronize()
    return host.tolist() == ONES


def side_overwrites_what_default_reads(device, default, side, mended):
    values = ready_ones(device)
    copied = values.clone()
    if mended:
        side.wait_stream(default)
    with side:
        values.add_(1)
    return copied.tolist() == ONES


def host_reads_before_the_copy(device, default, side, mended):
    host = ready_ones(device).to("cpu", non_blocking=True)
    if mended:
        default.record_event().synchronize()
    return host.tolist() == ONES


def host_overwrites_the_source_of_a_copy(device, default, side, mended):
    host = pinned_ones()
    values = host.to(device, non_blocking=True)
    if mended:
        default.synchronize()
    host.add_(1)
    return values.tolist() == ONES


def a_copy_overwrites_what_the_host_reads(device, default, side, mended):
    host, values = pinned_ones(), ready_ones(device).add_(1)
    early = host.tolist()
    host.copy_(values, non_blocking=True)
    return (early if mended else host.tolist()) == ONES


def memory_is_reused_while_side_reads_it(device, default, side, mended):
    values = ready_ones(device)
    with side:
        copied = values.clone()
    if mended:
        values.record_stream(side)
    del values
    torch.zeros(4, device=device)
    with side:
        return copied.tolist() == ONES


def side_writes_memory_that_default_still_uses(device, default, side, mended):
    values = torch.empty(4, device=device)
    if mended:
        side.wait_stream(default)
    with side:
        values.fill_(1)
    default.wait_stream(side)
    return values.tolist() == ONES


def a_helper_threads_wait_is_taken_for_the_streams(device, default, side, mended):
    values = ready_ones(device)
    with side:
        host = values.to("cpu", non_blocking=True)
    helper = threading.Thread(target=side.record_event().synchronize)
    helper.start()
    for _ in range(200):
        torch.zeros(1, device=device)
    if mended:
        default.wait_stream(side)
    values.add_(1)
    helper.join()
    return host.tolist() == ONES


SHOWN_BY = {
    side_reads_before_default_writes: "side_first",
    default_reads_before_side_writes: "default_first",
    default_overwrites_what_side_reads: "default_first",
    side_overwrites_what_default_reads: "side_first",
    host_reads_before_the_copy: "lazy",
    host_overwrites_the_source_of_a_copy: "lazy",
    a_copy_overwrites_what_the_host_reads: "eager",
    memory_is_reused_while_side_reads_it: "default_first",
    side_writes_memory_that_default_still_uses: "side_first",
    a_helper_threads_wait_is_taken_for_the_streams: "default_first",
}


@in_a_rank
def test_each_race_gives_wrong_values_and_its_wait_mends_it(device):
    def is_right(race, order, mended):
        stand_in.set_order(order)
        return race(device, torch.accelerator.current_stream(), torch.Stream(device), mended)

    for race, order in SHOWN_BY.items():
        assert not is_right(race, order, mended=False), race
        assert all(is_right(race, each, mended=True) for each in stand_in.ORDERS), race


@in_a_rank
def test_a_wait_is_for_the_record_that_came_before_it(device):
    event, side = torch.Event(device), torch.Stream(device)
    assert event.query()
    values = ready_ones(device)
    with side:
        values.add_(1)
        event.record()
        values.add_(1)
    assert not event.query()
    torch.accelerator.current_stream().wait_event(event)
    event.record(side)
    assert values.tolist() == TWOS
    while not event.query():
        pass
    assert values.tolist() == [3.0] * 4


@in_a_rank
def test_devices_do_not_mix_and_fresh_memory_is_poisoned(device):
    values = torch.ones(4, device=device)
    assert (values + torch.tensor(1.0)).tolist() == TWOS
    for mix in (values.add, values.add_, lambda host: torch.neg(values, out=host)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(torch.ones(4))
    assert torch.empty(4, device=device).isnan().all()


@in_a_rank
def test_only_plain_copies_of_page_locked_memory_do_not_block(device):
    def counts_of(work):
        with stand_in.counting() as (own, _):
            work()
        return own

    values, host = torch.ones(4, device=device), torch.zeros(8)
    blocks = Counts(bytes_down=16, blocking_copies=1, synchronisations=1)
    assert counts_of(lambda: host[:4].copy_(values, non_blocking=True)) == blocks
    assert counts_of(values.tolist) == blocks
    assert counts_of(values[0].item) == Counts(synchronisations=1)

    runtime = torch.get_device_module(device).cudart()
    assert runtime.cudaHostRegister(host.data_ptr(), host.nbytes - 4, 0) == 0
    assert runtime.cudaHostRegister(host.data_ptr() + 4, 4, 0) != 0
    assert counts_of(lambda: host[:4].copy_(values)) == blocks
    assert counts_of(lambda: host[::2].copy_(values, non_blocking=True)) == blocks
    assert counts_of(lambda: host[:4].copy_(values, non_blocking=True)) == Counts(bytes_down=16)
    narrow = values.bfloat16()
    assert counts_of(lambda: narrow.copy_(host[:4], non_blocking=True)) == Counts(bytes_up=16)
    with pytest.raises(RuntimeError, match="beyond its page-locked range"):
        host[4:].copy_(values, non_blocking=True)
    assert runtime.cudaHostUnregister(host.data_ptr()) == 0
    with pytest.raises(RuntimeError, match="unregistered while a copy was queued"):
        torch.accelerator.synchronize()


@in_a_rank
def test_each_thread_has_its_own_stream_and_counts(device):
    def helper():
        seen.append(torch.accelerator.current_stream())
        values.tolist()

    seen, values, default = [], ready_ones(device), torch.accelerator.current_stream()
    with stand_in.counting() as (own, every), torch.Stream(device):
        thread = threading.Thread(target=helper)
        thread.start()
        thread.join()
    assert seen == [default]
    assert (own, every) == (Counts(), Counts(16, 0, 1, 1))
