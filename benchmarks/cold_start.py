"""Bytes on the wire, for each of 25 M parameters, when two islands start from different seeds.

They are counted at the hosts' interfaces, both ways, with TLS and every header.
"""

import torch

import zeroband_ext
from benchmarks import harness, wan
from benchmarks.harness import Row

MILLIONS = 25


def _island(index: int, dtype: torch.dtype) -> float:
    torch.manual_seed(index)
    model = torch.nn.ParameterList(torch.randn(1_000_000, dtype=dtype) for _ in range(MILLIONS))
    harness.join(coordinator=f"{wan.address_of(1)}:29800", token=harness.TOKEN, log="error")
    zeroband_ext.DiLoCo(model).step()
    return sum(each.double().sum().item() for each in model)


def measure() -> list[Row]:
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        with wan.Wan() as internet:
            sums = harness.on_each([internet.host(1), internet.host(2)], _island, dtype)
            if sums[0] != sums[1]:
                raise RuntimeError("the islands have not started from the same weights")
            sent = internet.bytes_sent(1) + internet.bytes_sent(2)
        rows.append({"weights": str(dtype), "bytes a parameter": sent / MILLIONS / 1e6})
    return rows
