"""The public surface of the first release, listed. None of it may stop working."""

import inspect
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

import zeroband_ext
from tests.support import toy
from tests.support.cluster import command, finish, free_port, read_until, together, variables
from tests.support.commands import DIRECT, succeeds
from tests.support.script import Script
from zeroband_ext._config import settings

# By name: a value as it is written, and as it is understood.
SETTINGS = {
    "coordinator": ("a.example.org:29700", (("a.example.org", 29700),)),
    "island_size": ("node", "node"),
    "token": ("secret", "secret"),
    "insecure": ("yes", True),
    "run": ("first", "first"),
    "island": ("east", "east"),
    "min_islands": ("3", 3),
    "heartbeat_timeout": ("500ms", 0.5),
    "round_timeout": ("5m", 300),
    "port": ("29701", 29701),
    "advertise": ("b.example.org:7001", ("b.example.org", 7001)),
    "mode": ("dpu", "dpu"),
    "sync_every": ("90s", (0, 90)),
    "total_steps": ("1000", 1000),
    "outer_lr": ("0.5", 0.5),
    "outer_momentum": ("0.9", 0.9),
    "codec": ("int4", "int4"),
    "fragments": ("2", 2),
    "overlap": ("3", 3),
    "default": ("1", True),
    "vary_data": ("0", False),
    "log": ("debug", "debug"),
}
RUN_FIELDS = "run coordinator round global_step waiting_for settings islands events"
ISLAND_FIELDS = """name index address ranks state waiting_for steps pseudo_gradient_norm
    link_bytes_per_second bytes_sent round_seconds seconds_waiting seconds_running"""
METRICS = """up islands round global_step island_state island_ranks island_steps
    island_pseudo_gradient_norm island_link_bytes_per_second island_bytes_sent island_round_seconds
    island_seconds_waiting island_seconds_running"""
STATUS_FIELDS = "island island_index islands round global_step bytes_sent"
DILOCO = "params sync_every total_steps outer_lr outer_momentum codec overlap fragments"


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_as_a_variable_and_as_an_option(name, monkeypatch):
    written, understood = SETTINGS[name]
    assert getattr(settings.resolve(zeroband_ext.Options(**{name: written})), name) == understood
    monkeypatch.setenv(*variables({name: written}).popitem())
    assert getattr(settings.resolve(), name) == understood


def test_the_token_file_and_the_values_that_are_words(tmp_path):
    (tmp_path / "token").write_text("secret\n")
    assert settings.resolve(zeroband_ext.Options(token_file=tmp_path / "token")).token == "secret"
    for name, words in {"mode": "diloco ddp dpu", "codec": "fp32 bf16 int8 int4"}.items():
        assert [settings.parse(name, word) for word in words.split()] == words.split()


def test_the_python_api():
    assert {"DiLoCo", "Options", "global_group", "status", "sync"} <= {*zeroband_ext.__all__}
    assert [*inspect.signature(zeroband_ext.DiLoCo).parameters] == DILOCO.split()
    assert all(hasattr(zeroband_ext.DiLoCo, n) for n in ("step", "state_dict", "load_state_dict"))
    assert [*inspect.signature(zeroband_ext.global_group).parameters] == ["codec"]
    assert zeroband_ext.Options(nccl=None).nccl is None


def test_the_commands_that_watch_a_run(cluster):
    read_until(coordinator := cluster.command("coordinator", cluster.address), "listening")
    islands = cluster.islands("ab")
    together(islands, Script.join)
    toy.assert_identical(*together(islands, Script.rounds))
    assert {*STATUS_FIELDS.split()} <= vars(islands[0].do(Script.status)).keys()
    assert succeeds(cluster, "--version").startswith("zeroband 0.")
    assert "run default: round 1" in succeeds(cluster, "status")
    watch = cluster.command("status", cluster.address, "--watch", "--json", coordinator=None)
    for _ in range(2):
        survey = json.loads(read_until(watch, "^{").string)
    assert {*RUN_FIELDS.split()} <= survey.keys()
    assert {*ISLAND_FIELDS.split()} <= survey["islands"][0].keys()
    assert {"seconds_ago", "text"} <= survey["events"][0].keys()
    dashboard = cluster.command("dashboard", cluster.address, "--port", port := free_port())
    url = read_until(dashboard, f"http://127.0.0.1:{port}")[0]
    assert all(DIRECT.open(url + path).read() for path in ("/", "/dashboard.js"))
    assert {"survey", "error", "samples"} <= json.load(DIRECT.open(f"{url}/state?since=0")).keys()
    families = text_string_to_metric_families(DIRECT.open(f"{url}/metrics").read().decode())
    gauges = {each.name for each in families if each.type == "gauge" and each.samples}
    assert {f"zeroband_{name}" for name in METRICS.split()} <= gauges
    coordinator.terminate()
    assert finish(coordinator)[0] == 0


@pytest.mark.launching
@pytest.mark.usefixtures("torch_layer")
def test_the_commands_that_start_something(cluster, tmp_path):
    flags = ["--sites", 1, "--wait", "30s", "--parameters", "350M", "--step-time", "2s"]
    assert "is built, and ran" in succeeds(cluster, "doctor", cluster.address, *flags)
    (tmp_path / "train.py").write_text(
        "import sys, torch.distributed as d, zeroband_ext\n"
        "d.init_process_group('zeroband')\n"
        "print(sys.argv[1], d.get_world_size(), zeroband_ext.status().island)\n"
        "d.destroy_process_group()\n"
    )
    flags = ["--islands", 2, "--nproc-per-island", 1, "--max-restarts", 0]
    status, output = finish(command("run", *flags, tmp_path / "train.py", "runs/{island}"))
    assert status == 0 and "[island1] runs/island1 1 island1" in output, output
