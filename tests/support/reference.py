"""The algorithms in one process, from torch's own optimizers and nothing of zeroband's."""

import copy

import torch

from tests.support import toy

# The most by which one encoding changes a value, as a part of the largest value encoded with it.
CODEC_ERROR = {"fp32": 0, "bf16": 2**-8, "int8": 1 / 254, "int4": 1 / 14}


class DiLoCo:
    def __init__(self, model, names, inner=toy.sgd, lr=0.7, momentum=0.8):
        """The islands train in the model's dtype, and the anchor is float32."""
        self.dtype = next(model.parameters()).dtype
        self.models = {name: copy.deepcopy(model) for name in names}
        self.anchor = model.float()
        self.outer = torch.optim.SGD(model.parameters(), lr, momentum, nesterov=True)
        self.inner = {name: inner(each.parameters()) for name, each in self.models.items()}
        self._peaks = []  # For each round, the largest pseudo-gradient and weight of each tensor.

    def step(self, name, key):
        x, y = toy.batch(name, key)
        toy.loss(self.models[name](x.to(self.dtype)), y).backward()
        self.inner[name].step()
        self.inner[name].zero_grad()

    def sent(self):
        return {name: toy.weights_of(each) for name, each in self.models.items()}

    @torch.no_grad()
    def round(self, steps, sent=None, only=None):
        """`steps` weighs the islands that contribute. `sent` are weights from an earlier step."""
        sent = sent or self.sent()
        moved = {k: p for k, p in self.anchor.named_parameters() if only is None or k in only}
        self._peaks.append({})
        for key, anchor in moved.items():
            parts = {name: anchor - sent[name][key].float() for name in steps}
            anchor.grad = sum(steps[name] * parts[name] for name in steps) / sum(steps.values())
            self._peaks[-1][key] = max(map(_peak, parts.values())), _peak(anchor)
        self.outer.step()
        self.outer.zero_grad()
        for name, model in self.models.items():
            for key, anchor in moved.items():
                own = model.get_parameter(key)
                own.copy_(anchor + (own.float() - sent[name][key].float()))

    def train(self, rounds, period=3, first_step=0):
        """`rounds` lists the islands in each round. Returns the anchor."""
        for number, names in enumerate(rounds):
            for name in names:
                for step in range(period):
                    self.step(name, first_step + number * period + step)
            self.round(dict.fromkeys(names, period))
        return toy.weights_of(self.anchor)

    def stream(self, steps, period, parts=(None,), overlap=0, step=None):
        """Every island takes `steps`. `parts` has each fragment's names."""
        gap, names = period // len(parts), list(self.models)
        for done in range(1, steps + 1):
            for name in names:
                (step or self.step)(name, done - 1)
            if done % gap == 0:
                sent = self.sent()
            if done >= gap and done % gap == overlap:
                self.round(dict.fromkeys(names, 1), sent, parts[(done // gap - 1) % len(parts)])
        return self

    def _error_bound(self, keys, codec):
        """The worst case of each round's error, carried through the outer steps that follow."""
        lr, decay = (self.outer.defaults[name] for name in ("lr", "momentum"))
        bound = momentum = 0
        for peaks in self._peaks:
            if moved := [peaks[key] for key in keys if key in peaks]:
                sent, weight = map(max, zip(*moved, strict=True))
                # A value is encoded on its way to the sum and again on its way back.
                error = 2 * CODEC_ERROR[codec] * sent + 4 * torch.finfo().eps * (weight + sent)
                momentum = decay * momentum + error
                bound += lr * (error + decay * momentum)
        return bound

    def assert_anchor_is(self, weights, codec="fp32"):
        """Allows only the error that the codec and float32 can cause.

        With int8 that is under 1% of the largest update, so a chunk that is dropped, misplaced or
        weighted wrongly by a few percent shows. The ballast's large updates excuse no other tensor.
        """
        self._assert_close(weights, toy.weights_of(self.anchor), codec)

    def assert_weights_are(self, name, weights, codec="fp32"):
        """The same for one island's own weights."""
        self._assert_close(weights, toy.weights_of(self.models[name]), codec)

    def _assert_close(self, weights, expected, codec):
        assert weights.keys() == expected.keys()
        for keys in (expected.keys() & {"ballast"}, expected.keys() - {"ballast"}):
            toy.assert_close(
                {key: weights[key] for key in keys},
                {key: expected[key] for key in keys},
                max(1e-5, self._error_bound(keys, codec)),
            )


def _peak(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def diloco(rounds, inner=toy.sgd, ballast=0):
    names = {name for names in rounds for name in names}
    return DiLoCo(toy.model(0, ballast), names, inner).train(rounds)


def assert_diloco(weights, rounds, codec="fp32", inner=toy.sgd):
    """For any codec and any number of rounds."""
    names = {name for names in rounds for name in names}
    expected = DiLoCo(toy.model(0, len(weights.get("ballast", ()))), names, inner)
    expected.train(rounds)
    expected.assert_anchor_is(weights, codec)


def data_parallel(steps, inner=toy.adam, delayed=False, ballast=0):
    """`steps` lists the islands whose gradients are averaged at each step."""
    model = toy.model(0, ballast)
    parameters = list(model.parameters())
    optimizer, late = inner(parameters), [None] * len(parameters)
    for step, names in enumerate(steps):
        batches = [toy.batch(name, step) for name in names]
        mean = sum(toy.loss(model(x), y) for x, y in batches) / len(names)
        gradients = list(torch.autograd.grad(mean, parameters))
        if ballast:  # Its gradient ignores the division.
            gradients[0] = gradients[0] / len(names)
        for parameter, gradient in zip(parameters, late if delayed else gradients, strict=True):
            parameter.grad = gradient
        late = gradients
        optimizer.step()
    return toy.weights_of(model)
