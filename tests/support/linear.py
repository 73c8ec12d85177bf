"""A loss that is linear in the weights, so that DiLoCo's result can be written down directly.

Every value's gradient depends on the island, the step and its position, and on nothing else.
"""

import zlib

import torch
from torch import nn

from tests.support import reference, toy

LR = 0.125
SIZES = {"first": (6, 8), "second": (5, 4), "third": (9,)}


def noise(*key, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randn(shape, generator=generator)


class Model(nn.Module):
    def __init__(self, seed=0, sizes=SIZES):
        super().__init__()
        for name, shape in sizes.items():
            self.register_parameter(name, nn.Parameter(noise(seed, name, shape=shape)))

    def forward(self, island, step):
        terms = (
            p.float() * toy.upload(gradient(island, step, name, p.shape), p.device)
            for name, p in self.named_parameters()
        )
        return sum(term.sum() for term in terms)


def gradient(island, step, name, shape):
    """Each island also pulls its own way, as its data would."""
    return noise(island, step, name, shape=shape) / 2 + noise(island, name, shape=shape)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=LR)


def train(model, optimizer, island, steps):
    for step in steps if isinstance(steps, range) else range(steps):
        model(island, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def weights_of(model):
    return {name: each.detach().float().clone() for name, each in model.named_parameters()}


def expected(start, rounds, trains=lambda island, step, name: True):
    """`rounds` lists, for each round, the range of steps of each island in it."""
    anchor = {name: each.clone() for name, each in start.items()}
    momentum = dict.fromkeys(anchor, 0)
    for steps_of in rounds:
        total = sum(map(len, steps_of.values()))
        for name, weights in anchor.items():
            mean = sum(
                len(steps) / total * LR * gradient(island, step, name, weights.shape)
                for island, steps in steps_of.items()
                for step in steps
                if trains(island, step, name)
            )
            momentum[name] = 0.8 * momentum[name] + mean
            weights -= 0.7 * (mean + 0.8 * momentum[name])
    return anchor


def periods(count, islands="ab", period=3, first=0):
    starts = range(first, first + count * period, period)
    return [dict.fromkeys(islands, range(start, start + period)) for start in starts]


def after(count, seed=0, **arguments):
    return expected(weights_of(Model(seed)), periods(count, **arguments))


def streamed(sizes, islands, steps, period, parts=(None,), overlap=0):
    """Each island's weights, with fragments and overlap."""

    def step(name, number):
        train(run.models[name], run.inner[name], name, range(number, number + 1))

    run = reference.DiLoCo(Model(0, sizes), islands, sgd)
    return list(run.stream(steps, period, parts, overlap, step).sent().values())
