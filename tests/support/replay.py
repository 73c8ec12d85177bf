"""Replays a tuned run in one process from its islands' logs, with nothing of zeroband's."""

import json
import re

import torch

from tests.support import toy

FRAGMENTS = 24


def rounds_in(log):
    found = map(json.loads, re.findall("details of a round: (.*)", log))
    return {each["round"]: each for each in found if not each["probe"]}


def fragments_of(weights):
    """The largest tensors go first, each to the fragment that has least."""
    loads, chosen = [0] * FRAGMENTS, {}
    for key in sorted(sorted(weights), key=lambda key: -weights[key].numel()):
        chosen[key] = loads.index(min(loads))
        loads[chosen[key]] += weights[key].numel()
    return chosen


def two_bits(values):
    """Each block of 256 keeps its signs, and the mean size of its small and its large values."""
    blocks = []
    for block in values.flatten().split(256):
        sizes = block.abs()
        large = sizes > block.square().mean().sqrt()
        means = [
            (sizes[k].sum() / k.sum().clamp(min=1)).bfloat16().float() for k in (large, ~large)
        ]
        blocks.append(torch.where(large, *means).copysign(block))
    return torch.cat(blocks).view(values.shape)


def four_bits(values):
    blocks = values.flatten().split(256)
    levels = [(each * (7 / each.abs().max())).round() * (each.abs().max() / 7) for each in blocks]
    return torch.cat(levels).nan_to_num().view(values.shape)


class _Island:
    def __init__(self, name, ballast):
        self.name, self.steps = name, 0
        self.model = toy.model(0, ballast)
        self.optimizer = toy.sgd(self.model.parameters())
        self.anchor, self.run_step = toy.weights_of(self.model), 0  # As far as it knows.

    def catch_up(self, anchor, line):
        periods = (line["step"] - self.run_step) / line["period"]
        divisor = max(1, periods) * (2 + periods if set(line["gathers"]) - {self.name} else 1)
        for key, values in toy.weights_of(self.model).items():
            moved = anchor[key] + (values - self.anchor[key]) / divisor
            self.model.get_parameter(key).detach().copy_(moved)

    def train_to(self, step):
        for self.steps in range(self.steps + 1, step + 1):  # noqa: B020
            x, y = toy.batch(self.name, self.steps - 1)
            toy.loss(self.model(x), y).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return toy.weights_of(self.model)


def final_anchor(logs, ballast=0):
    """For float32 rounds. It also returns each round's gain, by its number."""
    rounds = {name: rounds_in(log) for name, log in logs.items()}
    islands = {name: _Island(name, ballast) for name in logs}
    anchor = toy.weights_of(toy.model(0, ballast))
    momentum, fragments, gains = dict.fromkeys(anchor, 0), fragments_of(anchor), {}
    for number in sorted({number for each in rounds.values() for number in each}):
        lines = {name: each[number] for name, each in rounds.items() if number in each}
        plan = next(iter(lines.values()))
        keys = [key for key in anchor if 0 <= fragments[key] - plan["fragment"] < plan["span"]]
        sent = {name: islands[name].train_to(line["began"]) for name, line in lines.items()}
        if total := sum(plan["weights"].values()):
            shares = {name: weight / total for name, weight in plan["weights"].items() if weight}
            own = mean = 0
            for key in keys:
                parts = [(share, anchor[key] - sent[name][key]) for name, share in shares.items()]
                update = sum(share * part for share, part in parts)
                own += sum(share * float(part.square().sum()) for share, part in parts)
                mean += float(update.square().sum())
                momentum[key] = plan["momentum"] * momentum[key] + update
                anchor[key] = anchor[key] - plan["lr"] * (update + plan["momentum"] * momentum[key])
            gains[number] = own / mean if mean else 1
        for name, line in lines.items():
            island = islands[name]
            island.train_to(line["landed"])
            if line["effect"] == "rebase":
                island.catch_up(anchor, line)
            for key in {"apply": keys, "rebase": [], "none": []}[line["effect"]]:
                island.model.get_parameter(key).detach().add_(anchor[key] - sent[name][key])
            island.anchor, island.run_step = dict(anchor), line["step"]
    return anchor, gains
