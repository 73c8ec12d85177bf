"""`report()`, and what `status`, the dashboard and Prometheus make of a run."""

import math
import re

import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import zeroband_ext
from tests.support import toy
from tests.support.cluster import RankError, eventually, read_until, together
from tests.support.commands import DIRECT, fails, succeeds, survey
from tests.support.script import Script
from zeroband_ext.cli import limits

ODD_NAME = '<b>[red]"a\\ b"'


def reported(cluster):
    return {each["name"]: each["reported"] for each in survey(cluster)["islands"]}


def test_numbers_of_any_type_reach_status_from_any_rank(cluster):
    def report(script):
        loss = torch.tensor([1.5 + script.rank], requires_grad=True) * 1
        zeroband_ext.report(loss=loss, lr=np.float32(0.25), tokens=7, **{ODD_NAME: math.nan})
        loss.detach().zero_()
        if script.rank == 1:
            zeroband_ext.report(last_stage=torch.tensor(2, dtype=torch.bfloat16))

    [island] = cluster.islands("a", 2, heartbeat_timeout=2)
    island.do(report)
    expected = {"loss": 1.5, "lr": 0.25, "tokens": 7, ODD_NAME: None, "last_stage": 2}
    eventually(lambda: reported(cluster) == {"a": expected}, "the numbers")
    assert re.search(rf"{re.escape(ODD_NAME)} +a +not finite", succeeds(cluster, "status"))


def test_bad_numbers_are_refused_and_names_are_bounded(cluster):
    zeroband_ext.report(loss=1)  # Outside a run.
    for given, kind, cause in (
        ({"loss": "1"}, TypeError, "one real number for loss, and got a str"),
        ({"loss": torch.ones(2)}, TypeError, r"Tensor of shape \[2\]"),
        ({"loss": None}, TypeError, "NoneType"),
        ({"x" * 65: 1}, ValueError, "1 to 64 printable"),
        ({"a\x1b[2J": 1}, ValueError, "printable"),
    ):
        with pytest.raises(kind, match=cause):
            zeroband_ext.report(**given)
    [island] = cluster.islands("a", heartbeat_timeout=2)
    with pytest.raises(RankError, match=r"at most 32 names in a run, and \S+32 is one too many"):
        island.do(lambda _: [zeroband_ext.report(**{f"{'😀' * 62}{n}": n}) for n in range(40)])
    eventually(lambda: len(reported(cluster)["a"]) == 32, "those that were taken")


def test_status_plots_a_number_over_the_runs_steps(cluster):
    [island] = cluster.islands("a", heartbeat_timeout=1)
    island.do(Script.join)
    for loss in (8, 4, 1):
        island.do(Script.rounds)
        island.do(lambda _, loss=loss: zeroband_ext.report(loss=loss))
        eventually(lambda loss=loss: reported(cluster)["a"] == {"loss": loss}, "the loss")
    assert survey(cluster)["history"] == {"loss": {"a": [[3, 8], [6, 4], [9, 1]]}}
    assert re.search("loss +a +1 +█▄▁ +1 to 8", succeeds(cluster, "status"))
    assert "#~_" in succeeds(cluster, "status", environment={"PYTHONIOENCODING": "ascii"})


@pytest.mark.parametrize("settings", [{}, {"tune": "auto"}], ids=["fixed", "tuned"])
def test_the_agreement_is_that_of_the_pseudo_gradients(cluster, settings):
    def train(script):
        script.build(seed=0)
        script.model.head.requires_grad_(False)
        script.sync()
        start = script.weights()
        sent = []
        script.train(2)
        script.before_step = lambda: sent.extend(
            start[name] - each.detach() + 0.05 * each.grad
            for name, each in script.model.named_parameters()
            if each.requires_grad
        )
        script.step()
        return torch.cat([each.flatten() for each in sent])

    parts = torch.stack(together(cluster.islands("abc", **settings), train)).double()
    products = parts @ parts.T
    between = (products.sum() - products.trace()) / 6
    found = survey(cluster)
    assert found["agreement"] == pytest.approx(float(between / (products.trace() / 3)), abs=1e-3)
    values = sum(each.numel() for each in toy.model().parameters())
    assert (found["shared_values"], found["model_values"]) == (values - toy.WIDTH - 1, values)


def island_of(name, **figures):
    usual = {"state": "training", "waiting_for": "", "step_seconds": 1, "waiting_share": 0}
    return {"name": name, "link_bytes_per_second": 0, **usual, **figures}


TUNED_TO_INT2 = {"plan": {"tune": "auto", "codec": "int2"}}


@pytest.mark.parametrize(
    ("a", "b", "run", "kind", "words"),
    [
        ({}, {}, {}, "compute", "another island would help"),
        ({}, {}, {"agreement": 0.95}, "compute", "another island would add little"),
        ({"waiting_share": 0.5}, {"step_seconds": 2}, {}, "slow_island", "b, whose steps take 2.0"),
        ({}, {"step_seconds": 2}, {}, "slow_island", "holds nobody up"),
        (
            {"waiting_share": 0.3, "link_bytes_per_second": 9e6},
            {"waiting_share": 0.3, "link_bytes_per_second": 2.5e6},
            {},
            "link",
            "The link of b, at 20 Mbit/s: all wait 30%",
        ),
        ({}, {}, TUNED_TO_INT2, "link", "rounds fit only in int2"),
        ({}, {"state": "silent"}, {}, "absent", "b is silent"),
        ({}, {"state": "fetching state"}, {}, "join", "b is fetching"),
        ({}, {"state": "starting"}, {}, "one_island", "Only a is training"),
        ({"waiting_for": "more islands"}, {}, {"plan": {}}, "start", "waits for more islands"),
    ],
)
def test_the_limit_is_named(a, b, run, kind, words):
    usual = {
        "islands": [island_of("a", **a), island_of("b", **b)],
        "plan": {"tune": "fixed", "codec": "int8"},
        "settings": {"ZEROBAND_MODE": "diloco", "ZEROBAND_CODEC": "int8"},
        "routes": [],
        "agreement": 0.2,
        "finished": False,
        "stopping": False,
    }
    limit = limits.limit_of(usual | run)
    assert limit["kind"] == kind and words in limit["text"]


def test_prometheus_gets_counters_on_a_chosen_address(cluster):
    islands = cluster.islands("ab", heartbeat_timeout=2)
    together(islands, Script.join)
    together(islands, Script.rounds, 2)
    islands[0].do(lambda _: zeroband_ext.report(**{ODD_NAME: 1.25}))
    dashboard = cluster.command("dashboard", "--host", "127.0.0.2", "--port", 0)
    url = read_until(dashboard, r"http://127\.0\.0\.2:\d+/")[0]

    def families():
        text = DIRECT.open(f"{url}metrics").read().decode()
        return {each.name: each for each in text_string_to_metric_families(text)}

    [sample] = eventually(lambda: families()["zeroband_island_reported"].samples, "the number")
    assert (sample.labels["name"], sample.labels["island"], sample.value) == (ODD_NAME, "a", 1.25)
    found = families()
    for counter, released in (
        ("sent_bytes", "bytes_sent"),
        ("waiting_seconds", "seconds_waiting"),
        ("running_seconds", "seconds_running"),
        ("optimizer_steps", "steps"),
    ):
        new, old = found[f"zeroband_island_{counter}"], found[f"zeroband_island_{released}"]
        assert (new.type, old.type) == ("counter", "gauge")
        assert new.samples[0].name.endswith("_total") and new.samples[0].value > 0
        assert [each.value for each in new.samples] == [each.value for each in old.samples]
    assert "--host is 'no such host'" in fails(cluster, "dashboard", "--host", "no such host")
