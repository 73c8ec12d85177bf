"""The fused kernels against torch's operators: 32 Mi values, one thread, median of 7."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.harness import Row, median_seconds
from zeroband_ext import _core

VALUES = 32 << 20
BLOCK = 256
TURNS = 7


def _row(name: str, *works: Callable[[], object]) -> Row:
    # In turns, so that both meet the same disturbances.
    turns = [[median_seconds(work, 1) for work in works] for _ in range(TURNS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return {
        "kernel": name,
        "zeroband, ms": ours * 1e3,
        "torch, ms": theirs * 1e3,
        "speed-up": theirs / ours,
    }


def measure() -> list[Row]:
    weights, anchor, momentum, update = (torch.randn(VALUES) for _ in range(4))
    anchor.grad = update
    outer = torch.optim.SGD([anchor], lr=0.7, momentum=0.8, nesterov=True, fused=True)
    encoded = torch.empty(_core.encoded_bytes(_core.Codec.int8, VALUES), dtype=torch.uint8)

    def step() -> None:
        torch.ops.zeroband.outer_step_(weights, anchor, momentum, update, 0.7, 0.8)

    def torch_step() -> None:
        outer.step()
        weights.copy_(anchor)

    def encode() -> None:
        inputs = anchor.data_ptr(), weights.data_ptr(), _core.DType.float32
        _core.encode_pseudo_gradient(_core.Codec.int8, *inputs, VALUES, encoded.data_ptr())

    def torch_encode() -> tuple[Tensor, Tensor]:
        blocks = (anchor - weights).view(-1, BLOCK)
        scales = blocks.abs().amax(1, keepdim=True) / 127
        return (blocks / scales).round().to(torch.int8), scales

    def encode_two_bits() -> None:
        inputs = anchor.data_ptr(), weights.data_ptr(), _core.DType.float32
        _core.encode_pseudo_gradient(_core.Codec.int2, *inputs, VALUES, encoded.data_ptr())

    def torch_encode_two_bits() -> tuple[Tensor, ...]:
        """Without packing the bits."""
        blocks = (anchor - weights).view(-1, BLOCK)
        sizes = blocks.abs()
        large = sizes > blocks.square().mean(1, keepdim=True).sqrt()
        means = ((sizes * kind).sum(1) / kind.sum(1) for kind in (~large, large))
        return blocks.signbit(), large, *means

    stepping = _row("outer step and write-back", step, torch_step)
    weights.normal_()
    rows = [stepping, _row("pseudo-gradient and int8", encode, torch_encode)]
    if hasattr(_core.Codec, "int2"):
        rows.append(_row("pseudo-gradient and int2", encode_two_bits, torch_encode_two_bits))
    return rows
