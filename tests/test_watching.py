"""`zeroband status`, `dashboard` and `doctor`, and what a job says of itself."""

import json
import shutil
import time
import urllib.error
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from selenium.webdriver.common.by import By

import zeroband_ext
from tests.support.cluster import RankError, command, eventually, finish, read_until, together
from tests.support.commands import DIRECT, survey
from tests.support.script import Script
from tests.support.sites import TOKEN, Sites, train
from zeroband_ext.cli.main import main

MARKUP = "<img src=x>[red]b"


@pytest.fixture
def run(cluster):
    cluster.settings["token"] = TOKEN
    islands = cluster.islands(["a", MARKUP, "c"])
    together(islands, Script.join)
    together(islands, Script.rounds, 2)
    return islands


@pytest.mark.launching
def test_status_shows_the_islands_and_why_one_went(cluster, run):
    run.pop().kill()
    together(run, Script.rounds)
    found = eventually(
        lambda: (s := survey(cluster)) and all(i["steps"] == 9 for i in s["islands"]) and s, "steps"
    )
    assert (found["round"], found["global_step"]) == (3, 9)
    assert found["settings"]["ZEROBAND_SYNC_EVERY"] == "3"
    assert [(i["name"], i["ranks"], i["state"]) for i in found["islands"]] == [
        (MARKUP, 1, "training"),
        ("a", 1, "training"),
    ]
    assert all(i["pseudo_gradient_norm"] > 0 < i["seconds_waiting"] for i in found["islands"])
    assert [(r["islands"], r["kind"]) for r in found["routes"]] == [([MARKUP, "a"], "direct")]
    status, table = finish(cluster.command("status", found["islands"][0]["address"]))
    assert status == 0 and "run default: round 3, step 9" in table and MARKUP in table
    assert "c lost its connection" in table and TOKEN not in table


def test_status_shows_the_settings_that_a_script_has_put_in_force(cluster):
    def start(script, sync_every):
        script.build()
        zeroband_ext.DiLoCo(script.model, sync_every=sync_every, codec="int4").step()

    together(cluster.islands("ab"), start, 7)
    found = survey(cluster)
    assert (found["settings"]["ZEROBAND_SYNC_EVERY"], found["settings"]["ZEROBAND_CODEC"]) == (
        "7",
        "int4",
    )
    with pytest.raises(RankError, match="ZEROBAND_SYNC_EVERY is 8 here and 7 in the run"):
        cluster.island("c").do(start, 8)
    kinds = {(each["kind"], each["severity"]) for each in survey(cluster)["events"]}
    assert {("joined", "info"), ("refused", "warning")} <= kinds


@pytest.mark.launching
def test_status_needs_the_token_and_a_run(cluster, run):
    for token in ("another", None):
        status, output = finish(cluster.command("status", token=token))
        assert status == 1 and "token" in output
    cluster.kill_all()
    status, output = finish(cluster.command("status"))
    assert status == 1 and cluster.address in output and "refused" in output


@pytest.mark.launching
def test_a_watch_follows_the_run_when_its_host_dies(cluster, run):
    watch = cluster.command("status", "--watch", "--json")
    read_until(watch, '"coordinator": "a"')
    run.pop(0).kill()
    together(run, Script.rounds)
    assert len(json.loads(read_until(watch, '"round": 3').string)["islands"]) == 2


def dashboard(cluster):
    return read_until(cluster.command("dashboard", "--port", 0), r"http://\S+")[0]


def test_metrics_and_the_dashboards_guard(cluster, run):
    url = dashboard(cluster)
    text = DIRECT.open(f"{url}metrics").read().decode()
    families = {each.name: each.samples for each in text_string_to_metric_families(text)}
    assert families["zeroband_round"][0].value == 2
    ranks = {each.labels["island"]: each.value for each in families["zeroband_island_ranks"]}
    assert ranks == {"a": 1, MARKUP: 1, "c": 1}
    with pytest.raises(urllib.error.HTTPError, match="400"):
        DIRECT.open(urllib.request.Request(f"{url}state", headers={"Host": "example.org"}))


def test_beyond_loopback_the_dashboard_only_reads(cluster, network):
    site = Sites(cluster, network)
    train([site("a", 1), site("b", 2)])
    server = site.process("dashboard", 2)
    server.start(lambda _: main(["dashboard", "--host", "0.0.0.0"]))
    server.await_log("nobody can change it there")

    def visit(_, path, method="GET"):
        try:
            request = urllib.request.Request(f"http://10.77.0.2:29780{path}", method=method)
            return DIRECT.open(request).read().decode()
        except urllib.error.HTTPError as error:
            return error.code

    visitor = site.process("visitor", 3)
    assert 'zeroband_route_round_trip_seconds{island="a",peer="b"' in visitor.do(visit, "/metrics")
    assert TOKEN not in visitor.do(visit, "/state") and "<svg" in visitor.do(visit, "/")
    assert [visitor.do(visit, "/stop"), visitor.do(visit, "/", "POST")] == [404, 501]


@pytest.fixture
def browser(monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs a browser: apt install chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_dashboard_in_a_browser(cluster, run, browser):
    def text_of(name):
        return browser.find_element(By.ID, name).text

    browser.get(url := dashboard(cluster))
    eventually(lambda: "round 2" in text_of("title"), "the page to fill")
    assert MARKUP in text_of("islands") and not browser.find_elements(By.TAG_NAME, "img")
    for plot in ("#round-time path", "#training path", "#membership rect"):
        eventually(lambda p=plot: len(browser.find_elements(By.CSS_SELECTOR, p)) >= 3, plot)
    together(run, lambda script: zeroband_ext.report(loss=len(script.name), **{MARKUP: 1e308}))
    together(run, lambda _: zeroband_ext.report(constructor=float("inf")))
    eventually(lambda: len(browser.find_elements(By.CSS_SELECTOR, "#numbers path")) == 6, "plots")
    eventually(lambda: "a not finite" in text_of("numbers"), "the last number")
    assert text_of("numbers").startswith("loss") and f"{MARKUP} 17" in text_of("numbers")
    assert "H 3, 1 fragment" in text_of("summary") and "410 of 410 values" in text_of("summary")
    assert "a and c: direct" in text_of("routes") and not browser.find_elements(By.TAG_NAME, "img")
    assert browser.find_elements(By.CSS_SELECTOR, "#agreement path")
    assert not [each for each in browser.get_log("browser") if "favicon" not in each["message"]]
    run.pop().kill()
    together(run, Script.rounds)
    eventually(lambda: "round 3" in text_of("title"), "the page to follow")
    assert "c lost its connection" in text_of("events")
    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    assert loaded and all(each["name"].startswith(url) for each in loaded)


@pytest.mark.usefixtures("torch_layer")
@pytest.mark.launching
def test_doctors_at_two_sites_measure_and_advise(cluster):
    words = ["doctor", "--parameters", "350M", "--step-time", "2s"]
    doctors = [cluster.command(*words, token=TOKEN, island=name) for name in "ab"]
    for status, output in map(finish, doctors):
        assert status == 0, output
        for line in ("layer for this torch is built", "same token", "round trip", "Mbit/s"):
            assert line in output
        assert "between a and b: direct" in output
        assert "other sites reach this one" in output and "will choose about SYNC_EVERY=" in output


@pytest.mark.usefixtures("torch_layer")
@pytest.mark.launching
def test_the_doctor_names_a_wrong_token(cluster):
    cluster.coordinator(token=TOKEN)
    status, output = finish(cluster.command("doctor", "--wait", "3s", token="another"))
    assert status == 1 and "another token" in output


@pytest.mark.launching
def test_bad_arguments_are_named(cluster):
    cluster.coordinator()
    for words, cause in (
        (["doctor", "--parameters", "many"], "--parameters is 'many'"),
        (["status"], "give the run's ADDRESS"),
        (["coordinator", cluster.address], "Address already in use"),
    ):
        status, output = finish(command(*words))
        assert status == 1 and cause in output and "Traceback" not in output


def test_the_log_hints_once_and_sums_up_and_rounds_show_in_the_profiler(cluster):
    def profile(script):
        with torch.profiler.profile() as profiler:
            script.rounds(5)
        return [event.name for event in profiler.events()].count("zeroband::round")

    a, b = islands = cluster.islands("ab")
    together(islands, Script.join)
    ranges = a.start(profile)
    a.await_log("waiting for b to reach round 1")
    time.sleep(1)
    b.do(Script.rounds, 5)
    assert ranges.result() == 5
    a.do(Script.leave)
    assert a.log.count("hint: ") == 1 and "summary: 5 rounds and 15 steps" in a.log
