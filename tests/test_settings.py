"""Settings as people type them."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeroband_ext import Options
from zeroband_ext._config import settings as _settings
from zeroband_ext._config.values import Address, Period


def resolve(monkeypatch, **variables):
    for name, text in variables.items():
        monkeypatch.setenv(f"ZEROBAND_{name.upper()}", str(text))
    return _settings.resolve()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("insecure", "True", True),
        ("insecure", " off ", False),
        ("heartbeat_timeout", "10", 10),
        ("heartbeat_timeout", "10s", 10),
        ("heartbeat_timeout", "500 ms", 0.5),
        ("round_timeout", "1.5H", 5400),
        ("sync_every", "10", Period(steps=10)),
        ("sync_every", "5m", Period(seconds=300)),
        ("total_steps", "10_000", 10000),
        ("codec", "INT8", "int8"),
        ("codec", "", "int8"),
        ("outer_lr", "7e-1", 0.7),
        ("island_size", "Node", "node"),
        ("coordinator", "tcp://Host:1", (Address("host", 1),)),
        ("coordinator", "[::1]:29700", (Address("::1", 29700),)),
        ("coordinator", " a:1 , b:2, ", (Address("a", 1), Address("b", 2))),
        ("coordinator", "  ", ()),
        ("advertise", "2001:db8::1", Address("2001:db8::1", 0)),
        ("token", "secret\r\n", "secret"),
    ],
)
def test_accepted(monkeypatch, name, text, value):
    assert getattr(resolve(monkeypatch, **{name: text}), name) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("coordinator", text) for text in ("host", "host:0", "host:70000", "::1:29700", "a b:1")),
        *(("sync_every", text) for text in ("0", "-3", "2.5", "10 steps")),
        *(("outer_lr", text) for text in ("nan", "0", "0,7")),
        ("outer_momentum", "1"),
        ("heartbeat_timeout", "0"),
        ("codec", "int3"),
        ("min_islands", "0"),
        ("insecure", "maybe"),
        ("overlap", "30"),
        ("fragments", "31"),
        ("island", "a\nb"),
    ],
)
def test_refused_with_the_name_and_what_it_accepts(monkeypatch, name, text):
    with pytest.raises(ValueError, match=f"ZEROBAND_{name.upper()} is .* accepts"):
        resolve(monkeypatch, **{name: text})


@given(
    st.sampled_from(sorted(_settings.PARSERS)),
    st.text() | st.from_regex(r"[][\d:.,a-z ]+", fullmatch=True),
)
def test_any_text_is_parsed_or_refused_by_name(name, text):
    try:
        _settings.parse(name, text)
    except ValueError as error:
        assert str(error).startswith(f"ZEROBAND_{name.upper()} is ")


@pytest.mark.parametrize(
    "raw",
    [
        b"s3cret",
        b"s3cret\n",
        b"s3cret\r\n",
        b"\xef\xbb\xbfs3cret\r\n",
        "s3cret\r\n".encode("utf-16"),
    ],
)
def test_token_files(monkeypatch, tmp_path, raw):
    (tmp_path / "token").write_bytes(raw)
    assert resolve(monkeypatch, token_file=tmp_path / "token").token == "s3cret"


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (None, "cannot be read"),
        (b"\n", "is empty"),
        (b"s3cret\nmore", "one short line"),
        (b"s3cret2", "differ"),
    ],
)
def test_bad_token_files(monkeypatch, tmp_path, raw, cause):
    if raw is not None:
        (tmp_path / "token").write_bytes(raw)
    with pytest.raises(ValueError, match=cause) as caught:
        resolve(monkeypatch, token="s3cret", token_file=tmp_path / "token")
    assert "s3cret" not in str(caught.value).replace(str(tmp_path), "")


def test_options_take_python_values():
    options = Options(
        coordinator=["a:1", "b:2"], sync_every=timedelta(minutes=1), mode="dpu", insecure=True
    )
    settings = _settings.resolve(options)
    assert settings.coordinator == (Address("a", 1), Address("b", 2))
    assert (settings.sync_every, settings.codec) == (Period(seconds=60), "fp32")


def test_every_setting_is_an_option():
    assert {*Options.__dataclass_fields__} == {*_settings.PARSERS, "nccl"}


@pytest.mark.parametrize(
    ("variables", "tuned", "buffers"),
    [
        ({}, True, "shared"),
        ({"total_steps": 100, "codec": ""}, True, "shared"),
        ({"buffers": "local"}, True, "local"),
        ({"tune": " Fixed"}, False, "local"),
        ({"tune": "AUTO", "codec": "int4", "overlap": 40}, True, "shared"),
        *(
            ({name: getattr(_settings.Settings, name)}, False, "local")
            for name in _settings.TRAINING
        ),
    ],
)
def test_a_training_setting_turns_the_tuner_off(monkeypatch, variables, tuned, buffers):
    settings = resolve(monkeypatch, **variables)
    assert (settings.tuned, settings.buffers) == (tuned, buffers)
    assert _settings.amend(settings, total_steps=5, codec=None).shared() == settings.shared()
    assert _settings.amend(settings, outer_lr=1).tuned == (variables.get("tune") == "AUTO")
