"""What a joiner is sent in ddp and dpu modes."""

import pytest
import torch

from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._training import snapshot

COUNT = 10_000


def holding(*tensors):
    parameters = [torch.nn.Parameter(each) for each in tensors]
    return {each: LocalParameter(each, str(at), []) for at, each in enumerate(parameters)}


def test_weights_that_are_exact_in_bf16_take_half_the_bytes_and_keep_their_bits():
    exact = torch.randn(COUNT).bfloat16().float()
    exact[:4] = torch.tensor([-0.0, torch.inf, torch.nan, 2.0**-130])
    inexact = exact.clone()
    inexact[-1] = 1 + 2**-23
    for weights, each in ((exact, 2), (exact.view(100, -1).t(), 2), (inexact, 4)):
        given = holding(weights, torch.ones(3, dtype=torch.float64), torch.ones(0))
        packed = memoryview(snapshot.pack(given, []))
        assert 0 < packed.nbytes - each * COUNT < 500
        taken = holding(*(torch.full_like(tensor, 7) for tensor in given))
        snapshot.unpack(packed, taken, [])
        for ours, theirs in zip(taken, given, strict=True):
            assert ours.detach().numpy().tobytes() == theirs.detach().numpy().tobytes()


def test_optimizer_state_that_was_halved_is_float32_again():
    given, taken = holding(torch.randn(5)), holding(torch.randn(5))
    ours, theirs = torch.optim.SGD(taken, 1), torch.optim.SGD(given, 1)
    theirs.state[next(iter(given))] = state = {"momentum_buffer": torch.arange(5.0)}
    snapshot.unpack(memoryview(snapshot.pack(given, [theirs])), taken, [ours])
    torch.testing.assert_close(ours.state[next(iter(taken))], state, rtol=0, atol=0)


def test_a_snapshot_of_another_length_is_refused():
    given = holding(torch.randn(5))
    packed = bytearray(memoryview(snapshot.pack(given, [])))
    for wrong in (packed[:-1], packed + b"\0"):
        with pytest.raises(ValueError, match="malformed snapshot"):
            snapshot.unpack(memoryview(wrong), given, [])
