"""A small model and its data. Sizes are odd, so that shards come out uneven or empty."""

import functools
import zlib

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

ROWS = 12
WIDTH = 7
HIDDEN = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(torch.tanh(self.up(self.norm(x))))


@functools.cache
def patterns(count):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(-3, 4, (WIDTH, count), generator=generator, dtype=torch.float32)


def upload(tensor, device):
    """Without waiting for the device, which would hide a wait that zeroband lacks."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@functools.cache
def _patterns_on(device, count):
    return patterns(count).to(device)


class _MoveBallast(torch.autograd.Function):
    """Passes the output through, and gives the ballast a gradient that depends on the batch alone.

    The gradient is a mean over rows, so ranks that divide a batch average to the gradient of the
    whole. It is an odd number of quarters: exact in any order of summing, and never zero. A step of
    `sgd` moves a value by about 0.3, differently for each island, step and position.

    It does not pass through the loss, so it ignores a factor on the loss.
    """

    @staticmethod
    def forward(context, output, ballast, x):
        signs = x.detach().float().sign().flatten(0, -2)
        mixture = signs.sum(0) * (2 * ROWS / len(signs))
        with torch.autocast(x.device.type, enabled=False):
            sums = mixture @ _patterns_on(x.device, len(ballast))
        context.gradient = ((sums + 1) / 4).to(ballast)
        return output.clone()

    @staticmethod
    def backward(context, incoming):
        return incoming, context.gradient, None


class Model(nn.Module):
    def __init__(self, ballast=0):
        super().__init__()
        self.first, self.second, self.head = Block(), Block(), nn.Linear(WIDTH, 1)
        # It makes rounds as large as a test needs.
        self.ballast = nn.Parameter(torch.randn(ballast)) if ballast else None

    def forward(self, x):
        y = self.head(self.second(self.first(x)))
        return y if self.ballast is None else _MoveBallast.apply(y, self.ballast, x)


def model(seed=0, ballast=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Model(ballast)


def batch(island, step):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{island} {step}".encode()))
    x = torch.randn(ROWS, 2, WIDTH, generator=generator)
    return x, x.sum(-1, keepdim=True).sin()


def loss(output, target):
    return nn.functional.mse_loss(output.float(), target)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def adam(parameters):
    # A large epsilon keeps it from magnifying rounding errors.
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def fused_adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, fused=True)


def zero(parameters):
    return ZeroRedundancyOptimizer(list(parameters), torch.optim.AdamW, lr=0.01, eps=1e-3)


class Pair:
    """Two optimizers that a script steps one after the other."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.parts = [sgd(parameters[:3]), sgd(parameters[3:])]

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()


def weights_of(module):
    return {name: each.detach().clone() for name, each in module.named_parameters()}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_identical(first, *others):
    for other in others:
        assert_close(other, first, 0)
