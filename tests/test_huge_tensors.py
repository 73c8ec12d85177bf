"""The kernels on one tensor of over 2^31 values. tests/native/layout_test.cpp has its tiling."""

import ctypes
import math
import mmap
import os

import pytest
import torch

from zeroband_ext import _core
from zeroband_ext._model.local_parameters import Shard
from zeroband_ext._training import staging

pytestmark = pytest.mark.slow

SHAPE = (2**15 + 2, 2**16)
COUNT = math.prod(SHAPE)
TAIL = 4 * SHAPE[1]  # Half of it lies beyond 2^31.
WINDOW_BYTES = 4 << 20
MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000


def sparse(tail):
    """Zeros, and then `tail`. The zeros are one window that is mapped again and again."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    values = torch.frombuffer(mmap.mmap(-1, 4 * COUNT, flags), dtype=torch.float32)
    map_at = ctypes.CDLL(None).mmap
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    map_at.restype = ctypes.c_void_p
    window = os.memfd_create("zeros")
    os.ftruncate(window, WINDOW_BYTES)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED
    for number in range(4 * (COUNT - TAIL) // WINDOW_BYTES):
        address = values.data_ptr() + number * WINDOW_BYTES
        assert (
            map_at(address, WINDOW_BYTES, access, flags | mmap.MAP_POPULATE, window, 0) == address
        )
    os.close(window)
    values[-TAIL:] = tail
    return values


def tails(count):
    return list(torch.randn(count, TAIL, generator=torch.Generator().manual_seed(0)))


def assert_ends_in(values, tail):
    assert values[-TAIL:].equal(tail)
    assert not values[:WINDOW_BYTES].any()  # A write to a wrapped index would show here.


def test_the_digests_of_its_shards_add_up_and_show_its_last_value():
    values = sparse(*tails(1))
    whole = staging.digest(values, Shard("", SHAPE, (0, 0), SHAPE, 0))
    rows = SHAPE[0] - 1
    last = Shard("", SHAPE, (rows, 0), (1, SHAPE[1]), 0)
    first = staging.digest(values, Shard("", SHAPE, (0, 0), (rows, SHAPE[1]), 0))
    assert first + staging.digest(values[-SHAPE[1] :], last) == whole
    values[-1] += 1
    assert first + staging.digest(values[-SHAPE[1] :], last) != whole


@pytest.mark.usefixtures("torch_layer")
def test_the_outer_step_reaches_its_end():
    small = tails(4)
    large = list(map(sparse, small))
    for tensors in (small, large):
        torch.ops.zeroband.outer_step_(*tensors, 0.7, 0.8)
    for values, tail in zip(large, small, strict=True):
        assert_ends_in(values, tail)


def test_its_pseudo_gradient_is_encoded_and_decoded():
    def through_int4(anchor, weights, out):
        codec, count = _core.Codec.int4, len(anchor)
        encoded = torch.empty(_core.encoded_bytes(codec, count), dtype=torch.uint8)
        addresses = anchor.data_ptr(), weights.data_ptr()
        _core.encode_pseudo_gradient(
            codec, *addresses, _core.DType.float32, count, encoded.data_ptr()
        )
        _core.decode(codec, encoded.data_ptr(), count, out.data_ptr())
        return out

    small = tails(3)
    large = list(map(sparse, small))
    assert_ends_in(through_int4(*large), through_int4(*small))
