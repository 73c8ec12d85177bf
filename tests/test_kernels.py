"""The outer step and the codecs, against torch."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import replay, toy
from zeroband_ext import _core
from zeroband_ext._torch import layer

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def outer_step(torch_layer):
    return torch.ops.zeroband.outer_step_


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (5, 7), (100_003,)])
@pytest.mark.parametrize("strided", [False, True])
def test_the_outer_step_is_nesterov_sgd(outer_step, dtype, shape, strided):
    def lay_out(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0] if strided else tensor.clone()

    torch.manual_seed(0)
    expected = torch.randn(shape, requires_grad=True)
    optimizer = torch.optim.SGD([expected], lr=0.7, momentum=0.8, nesterov=True)
    anchor, momentum = lay_out(expected.detach()), lay_out(torch.zeros(shape))
    param = torch.nn.Parameter(lay_out(torch.zeros(shape, dtype=dtype)))
    for _ in range(3):
        expected.grad = torch.randn(shape)
        outer_step(param, anchor, momentum, lay_out(expected.grad), 0.7, 0.8)
        optimizer.step()
    toy.assert_close(anchor, expected.detach())
    toy.assert_close(momentum, optimizer.state[expected]["momentum_buffer"])
    assert torch.equal(param, anchor.to(dtype))


@pytest.mark.parametrize("size", [3, 16, 50, 2047, 2048, 4099])
def test_the_outer_step_stays_within_a_parameter_at_any_alignment(outer_step, size):
    for offset in range(17):
        storage, anchor = torch.zeros(size + 40), torch.zeros(size)
        update = torch.arange(1.0, size + 1)
        outer_step(storage[offset : offset + size], anchor, torch.zeros(size), update, 1, 0)
        assert torch.equal(storage, torch.nn.functional.pad(-update, (offset, 40 - offset)))


def test_the_outer_step_writes_a_parameter_at_an_odd_address(outer_step):
    param = torch.frombuffer(bytearray(4 * 5000 + 1), dtype=torch.float32, offset=1)
    update = torch.arange(5000.0)
    outer_step(param, torch.zeros(5000), torch.zeros(5000), update, 1, 0)
    assert torch.equal(param, -update)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [100, 5003])
def test_the_outer_step_rounds_after_every_operation(outer_step, dtype, size):
    """A fused multiply-add would give other bits than a processor without one."""
    torch.manual_seed(0)
    param, (anchor, momentum, update) = torch.empty(size, dtype=dtype), torch.randn(3, size)
    velocity = momentum * 0.8 + update
    moved = anchor - (update + velocity * 0.8) * 0.7
    outer_step(param, anchor, momentum, update, 0.7, 0.8)
    toy.assert_identical([param, anchor, momentum], [moved.to(dtype), moved, velocity])


@pytest.mark.parametrize("dtype", DTYPES)
def test_opcheck(outer_step, dtype):
    arguments = torch.randn(4, 3).to(dtype), *(torch.randn(4, 3) for _ in range(3)), 0.7, 0.8
    assert set(torch.library.opcheck(outer_step.default, arguments).values()) == {"SUCCESS"}


def test_bad_arguments_are_named(outer_step):
    param, anchor, momentum, update = (torch.ones(3) for _ in range(4))
    for cause, arguments in {
        "param must be float32, bfloat16 or float16": (param.double(), anchor, momentum, update),
        "anchor must be float32": (param, anchor.half(), momentum, update),
        "update has shape": (param, anchor, momentum, update[:2]),
        "single memory location": (param, anchor, anchor, update),
        "dense tensors": (param.to_sparse(), anchor, momentum, update),
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
            outer_step(*arguments, 0.7, 0.8)
    toy.assert_identical([anchor, momentum], [torch.ones(3)] * 2)


def through(codec, anchor, weights):
    codec, dtype = getattr(_core.Codec, codec), getattr(_core.DType, str(weights.dtype)[6:])
    count = len(anchor)
    encoded, decoded = (
        torch.empty(_core.encoded_bytes(codec, count), dtype=torch.uint8),
        torch.empty(count),
    )
    _core.encode_pseudo_gradient(
        codec, anchor.data_ptr(), weights.data_ptr(), dtype, count, encoded.data_ptr()
    )
    _core.decode(codec, encoded.data_ptr(), count, decoded.data_ptr())
    return decoded


@given(st.integers(1, 70_000), st.sampled_from(DTYPES), st.integers(-30, 3))
def test_codecs_stay_within_half_a_level(count, dtype, exponent):
    generator = torch.Generator().manual_seed(count)
    anchor, weights = torch.randn(2, count, generator=generator) * 10.0**exponent
    weights = weights.to(dtype)
    exact = anchor - weights.float()
    assert torch.equal(through("fp32", anchor, weights), exact)
    assert torch.equal(through("bf16", anchor, weights), exact.bfloat16().float())
    largest = torch.cat([block.abs().max().expand(len(block)) for block in exact.split(256)])
    for codec, levels in (("int8", 127), ("int4", 7)):
        assert ((through(codec, anchor, weights) - exact).abs() <= 0.5001 * largest / levels).all()


@given(st.integers(1, 3000), st.integers(-12, 3), st.sampled_from([1, 3, 15]))
def test_two_bits_always_lose_less_than_they_are_given(count, exponent, tails):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) ** tails
    values = (values * 10.0**exponent).clamp(-1e15, 1e15)
    decoded = through("int2", values, torch.zeros(count))
    torch.testing.assert_close(decoded, replay.two_bits(values), rtol=2**-7, atol=0)
    for block, error in zip(values.split(256), (values - decoded).split(256), strict=True):
        assert error.double().norm() < 0.9 * block.double().norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_two_bits_keep_a_value_that_is_not_finite(value):
    values = torch.ones(300).index_fill(0, torch.tensor(7), value)
    finite = through("int2", values, torch.zeros(300)).isfinite()
    assert not finite[7] and finite[256:].all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_as_torch_reads_it(dtype):
    weights = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    decoded = through("fp32", torch.zeros(len(weights)), weights)
    torch.testing.assert_close(decoded, -weights.float(), rtol=0, atol=0, equal_nan=True)


@given(st.integers(0, 20_000), st.integers(0, 20_000))
def test_releasing_zeros_changes_no_byte(start, count):
    memory = torch.ones(50_000, dtype=torch.uint8)
    memory[start : start + count] = 0
    expected = memory.clone()
    _core.release_zeros(memory.data_ptr() + start, count)
    assert torch.equal(memory, expected)


def test_the_torch_layer_is_not_built_from_other_headers_than_the_core(tmp_path, monkeypatch):
    sources = shutil.copytree(layer.SOURCES, tmp_path / "csrc")
    with (sources / "collective/call.h").open("a") as header:
        header.write("// An edit.\n")
    monkeypatch.setattr(layer, "SOURCES", sources)
    with pytest.raises(RuntimeError, match=r"headers .* have changed .* build it again"):
        layer.build("global_group")
