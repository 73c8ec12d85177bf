"""Properties of the pure parts of the Python layer."""

import json
import math
import struct
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import Period
from zeroband_ext._model import local_parameters
from zeroband_ext._training import record, staging
from zeroband_ext._training.policy import policy_of
from zeroband_ext.cli import advice
from zeroband_ext.cli.run import divide_gpus

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4)


@given(shapes, st.data())
def test_the_boxes_of_a_range_hold_it_in_order_and_their_digests_add_up(shape, data):
    whole = torch.arange(float(math.prod(shape))).view(shape)
    cut = data.draw(st.integers(0, whole.numel()))
    found, digests = [], 0
    for begin, end in ((0, cut), (cut, whole.numel())):
        for offset, size in local_parameters.boxes_of(shape, begin, end):
            box = whole[tuple(slice(a, a + n) for a, n in zip(offset, size, strict=True))].flatten()
            found += box.tolist()
            digests += staging.digest(box, local_parameters.Shard("", shape, offset, size, 0))
    assert found == whole.flatten().tolist()
    assert digests % 2**64 == staging.digest(
        whole, local_parameters.local_parameter_of(whole, "").shards[0]
    )


@given(st.lists(st.integers(1, 1000), min_size=8), st.integers(1, 8))
def test_fragments_differ_by_at_most_one_parameter(volumes, fragments):
    loads = [0] * fragments
    for volume, fragment in zip(volumes, _core.assign_fragments(volumes, fragments), strict=True):
        loads[fragment] += volume
    assert min(loads) > 0 and max(loads) - min(loads) <= max(volumes)


def _gap_before(rounds, settings):
    schedule = _core.DiLoCoSchedule(json.dumps(policy_of(settings)), 1, "a")
    schedule.restore(json.dumps({"version": {"round": rounds}, "counts": {"sent_at": [0]}}))
    return json.loads(schedule.save())["version"]["plan"]["gap"]


@given(st.integers(1, 64), st.integers(0, 200), st.integers(0, 100))
def test_each_fragment_goes_every_h_steps(fragments, extra, first):
    settings = Settings(sync_every=Period(fragments + extra), fragments=fragments)
    gaps = [_gap_before(first + turn, settings) for turn in range(fragments)]
    assert sum(gaps) == fragments + extra and max(gaps) - min(gaps) <= 1


@given(
    st.lists(st.integers(1, 2**64 - 1), min_size=14, max_size=14),
    st.lists(st.integers(0, 2**40), min_size=1, max_size=64),
)
def test_a_header_comes_back_as_it_was(numbers, sent_at):
    saved = record.Record(*numbers, tuple(sent_at))
    assert record.decode(record.encode(saved)) == saved


def test_the_header_of_format_version_2():
    numbers = [2, 0x5A45524F42414E45, 0, 1, -2, 3, 1001, 5, 6, 2, 1, 9, 8, 30, 0, 0, 0, 1, 8]
    plan = [0, 30, 0x4004000000000000, 1, 3, 2, 0x3FE0000000000000, 0x3FE8000000000000]
    header = torch.tensor(numbers + [0] * (82 - len(numbers)) + plan + [0] * 6)
    saved = record.decode(header)
    assert (saved.round, saved.sent_at) == (1001, (8,))
    assert vars(saved.plan) == {
        **{"fragment": 0, "flags": 0, "gap": 30, "seconds": 2.5, "overlap": 1},
        **{"codec_up": 3, "codec_down": 2, "lr": 0.5, "momentum": 0.75},
    }
    assert (saved.peak, saved.loaded, saved.run) == (0, 0, 0)
    assert record.checksums_in(header) == (0, 0, 0)


def _header(version=3, flags=0):
    numbers = [version, 0x5A45524F42414E45, 0, 1, -2, 3, 1001, 5, 6, 2, 1, 9, 8, 30, 0, 0, 0, 1, 8]
    plan = [flags << 32, 30, 0x4004000000000000, 1, 3, 2, 0x3FE0000000000000, 0x3FE8000000000000]
    numbers += [0] * (82 - len(numbers)) + plan + [-7, 11, 0x3FD0000000000000, 99 << 32 | 4, 0]
    numbers.append(1 + zlib.crc32(struct.pack("<95q", *numbers)))
    numbers[2], numbers[94] = 77, 13
    return torch.tensor(numbers)


@pytest.mark.parametrize(("version", "flags"), [(3, 0), (4, 3)])
def test_the_header_since_format_version_3(version, flags):
    saved = record.decode(header := _header(version, flags))
    assert record.flags_of(saved) == flags
    assert (saved.round, saved.plan.lr, saved.peak, saved.loaded, saved.run) == (
        1001,
        0.5,
        0.25,
        4,
        99,
    )
    assert (checksums := record.checksums_in(header)) == (2**64 - 7, 11, 13)
    assert torch.equal(record.encode(saved, 77, checksums), _header(4, flags))


@given(st.sampled_from([*range(3, 94), 95]), st.integers(0, 62))
def test_a_flipped_bit_in_a_header_is_found(position, bit):
    header = _header()
    header[position] ^= 1 << bit
    with pytest.raises(record.DamageError):
        record.decode(header)


def test_the_header_of_format_version_1():
    numbers = [1, 0x5A45524F42414E45, 0, 1, -2, 3, 1001, 5, 6, 2, 1, 9, 8, 30, 0, 0, 0, 1, 8]
    saved = record.decode(torch.tensor(numbers + [0] * (96 - len(numbers))))
    assert vars(saved) == {
        **{"mode": 1, "id": 2**64 - 2, "history": 3, "round": 1001, "work": 5, "step": 6},
        **{"islands": 2, "index": 1, "steps": 9, "round_at": 8, "gap": 30, "flying": 0},
        **{"flight_weight": 0, "flight_steps": 0, "sent_at": (8,)},
    }


@given(st.floats(1e5, 1e11), st.floats(0.01, 30), st.floats(1e6, 1e10), st.floats(0, 0.4))
def test_the_tuner_hides_the_link_and_spends_in_order(parameters, step, rate, round_trip):
    plan = advice.advise(parameters, step, rate, round_trip)
    assert 1 <= plan.fragments <= 8 and plan.overlap * plan.fragments <= plan.sync_every
    if plan.overlap == 0:
        assert (plan.codec, plan.sync_every) == ("int8", 30)
        assert plan.round_seconds <= max(0.25, 0.01 * 30 * step)
        return
    bits = {"int8": 8, "int4": 4, "int2": 2}
    sending = parameters * bits[plan.codec] / 8 / rate
    assert sending + plan.fragments * 1.5 * round_trip <= plan.sync_every * step
    # A longer period is the last resort, unless it is the latency that asks for it.
    assert plan.sync_every == 30 or plan.codec == "int2" or sending < 1.5 * round_trip + step
    faster = advice.advise(parameters, step, 4 * rate, round_trip)
    assert bits[faster.codec] >= bits[plan.codec]


def test_gpus_are_divided_among_islands():
    assert divide_gpus(list("01234"), 2) == ["0,1", "2,3"]
    assert divide_gpus(["GPU-a", "GPU-b"], 3) == ["GPU-a", "GPU-b", "GPU-a"]
