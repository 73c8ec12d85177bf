"""The algorithms in one process, from torch's own optimizers and nothing of zeroband's."""

import copy

import torch

from tests.support import toy


class DiLoCo:
    def __init__(self, model, names, inner=toy.sgd, lr=0.7, momentum=0.8):
        self.anchor = model
        self.outer = torch.optim.SGD(model.parameters(), lr, momentum, nesterov=True)
        self.models = {name: copy.deepcopy(model) for name in names}
        self.inner = {name: inner(each.parameters()) for name, each in self.models.items()}

    def step(self, name, key):
        x, y = toy.batch(name, key)
        toy.loss(self.models[name](x), y).backward()
        self.inner[name].step()
        self.inner[name].zero_grad()

    def sent(self):
        return {name: toy.weights_of(each) for name, each in self.models.items()}

    @torch.no_grad()
    def round(self, steps, sent=None, only=None):
        """`steps` weighs the islands that contribute. `sent` are weights from an earlier step."""
        sent = sent or self.sent()
        moved = {k: p for k, p in self.anchor.named_parameters() if only is None or k in only}
        for key, anchor in moved.items():
            parts = (count * (anchor - sent[name][key]) for name, count in steps.items())
            anchor.grad = sum(parts) / sum(steps.values())
        self.outer.step()
        self.outer.zero_grad()
        for name, model in self.models.items():
            for key, anchor in moved.items():
                own = model.get_parameter(key)
                own.copy_(anchor + (own - sent[name][key]))

    def train(self, rounds, period=3, first_step=0):
        """`rounds` lists the islands in each round. Returns the anchor."""
        for number, names in enumerate(rounds):
            for name in names:
                for step in range(period):
                    self.step(name, first_step + number * period + step)
            self.round(dict.fromkeys(names, period))
        return toy.weights_of(self.anchor)


def diloco(rounds, inner=toy.sgd, ballast=0):
    names = {name for names in rounds for name in names}
    return DiLoCo(toy.model(0, ballast), names, inner).train(rounds)


def data_parallel(steps, inner=toy.adam, delayed=False):
    """`steps` lists the islands whose gradients are averaged at each step."""
    model = toy.model()
    parameters = list(model.parameters())
    optimizer, late = inner(parameters), [None] * len(parameters)
    for step, names in enumerate(steps):
        batches = [toy.batch(name, step) for name in names]
        mean = sum(toy.loss(model(x), y) for x, y in batches) / len(names)
        gradients = torch.autograd.grad(mean, parameters)
        for parameter, gradient in zip(parameters, late if delayed else gradients, strict=True):
            parameter.grad = gradient
        late = gradients
        optimizer.step()
    return toy.weights_of(model)
