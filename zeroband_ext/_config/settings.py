"""The settings in force: options and `ZEROBAND_` variables, checked and with their defaults."""

import codecs
import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zeroband_ext._config import values
from zeroband_ext._config.values import Address, Part, Period
from zeroband_ext._options import Options

PREFIX = "ZEROBAND_"
CODECS = ("fp32", "bf16", "int8", "int4", "int2")
# Giving any of these turns the tuner off, unless TUNE says otherwise.
TRAINING = ("mode", "codec", "sync_every", "outer_lr", "outer_momentum", "fragments", "overlap")
# As a value of `zeroband set`, it gives a setting back to the tuner.
AUTO = "auto"
MAX_FRAGMENTS = 64
MAX_TOKEN_FILE_BYTES = 4096
DIALS_OUT_ONLY = Address("none", 0)

PARSERS: dict[str, Callable[[Any], Any]] = {
    "coordinator": values.addresses,
    "island_size": values.island_size,
    "token": str,
    "token_file": os.fspath,
    "insecure": values.flag,
    "run": values.name,
    "island": values.name,
    "min_islands": values.whole(1, 1024),
    "mode": values.choice("diloco", "ddp", "dpu"),
    "tune": values.choice("auto", "fixed"),
    "sync_every": values.period,
    "total_steps": values.whole(1),
    "outer_lr": values.number(lambda lr: lr > 0, "a number above 0"),
    "outer_momentum": values.number(lambda mu: 0 <= mu < 1, "a number from 0 to below 1"),
    "codec": values.choice(*CODECS),
    "overlap": values.whole(0),
    "fragments": values.whole(1, MAX_FRAGMENTS),
    "heartbeat_timeout": values.timeout,
    "round_timeout": values.timeout,
    "port": values.whole(0, 65535),
    "advertise": values.host_and_port,
    "default": values.flag,
    "replace": values.flag,
    "check": values.choice("error", "warn"),
    "buffers": values.choice("local", "shared"),
    "vary_data": values.flag,
    "data_shard": values.part,
    "log": values.choice("debug", "info", "warning", "error", "critical"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    coordinator: tuple[Address, ...] = ()
    island_size: int | str | None = None
    token: str = dataclasses.field(default="", repr=False)
    insecure: bool = False
    run: str = "default"
    island: str | None = None
    min_islands: int | None = None
    mode: str = "diloco"
    tune: str = "fixed"
    sync_every: Period = Period(steps=30)  # noqa: RUF009
    total_steps: int | None = None
    outer_lr: float = 0.7
    outer_momentum: float = 0.8
    codec: str = "int8"
    overlap: int = 0
    fragments: int = 1
    heartbeat_timeout: float = 10
    round_timeout: float = 600
    port: int = 0
    advertise: Address | None = None
    default: bool = False
    replace: bool = False
    check: str = "error"
    buffers: str = "local"
    vary_data: bool = True
    data_shard: Part | None = None
    log: str = "info"
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)  # By the user.

    def __post_init__(self) -> None:
        if self.mode != "diloco" and (self.overlap or self.fragments > 1):
            raise ValueError(
                f"ZEROBAND_OVERLAP and ZEROBAND_FRAGMENTS belong to ZEROBAND_MODE=diloco, and the "
                f"mode is {self.mode}"
            )
        if self.mode != "diloco" and self.codec == "int2":
            raise ValueError(
                "ZEROBAND_CODEC=int2 needs the error feedback of ZEROBAND_MODE=diloco, and the "
                f"mode is {self.mode}"
            )
        steps = self.sync_every.steps
        if steps and self.fragments > steps:
            raise ValueError(
                f"ZEROBAND_FRAGMENTS is {self.fragments}; it accepts at most "
                f"ZEROBAND_SYNC_EVERY, which is {steps}"
            )
        if steps and self.overlap >= steps / self.fragments:
            raise ValueError(
                f"ZEROBAND_OVERLAP is {self.overlap}; it accepts less than ZEROBAND_SYNC_EVERY / "
                f"ZEROBAND_FRAGMENTS, which is {steps / self.fragments:g}"
            )

    @property
    def lone(self) -> bool:
        return not self.coordinator and self.island_size is None

    @property
    def tuned(self) -> bool:
        return self.tune == "auto" and self.mode == "diloco"

    @property
    def beyond_loopback(self) -> bool:
        return bool(self.token) or self.insecure

    def shared(self) -> dict[str, str]:
        """Those that must be equal throughout a run."""
        names = TRAINING if self.mode == "diloco" else ("mode", "codec")
        shown = {name: str(getattr(self, name)) for name in names}
        kept = [name.upper() for name in names[1:] if name in self.given and self.tuned]
        shown["tune"] = "auto" if self.tuned else "fixed"
        shown["tune"] += f" but for {', '.join(kept)}" if kept else ""
        shown["buffers"] = self.buffers
        return {PREFIX + name.upper(): value for name, value in shown.items()}


def parse(name: str, value: Any) -> Any:
    """Returns None for an empty value, which counts as unset."""
    value = value.strip() if isinstance(value, str) else value
    if value is None or value == "":
        return None
    try:
        return PARSERS[name](value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{PREFIX}{name.upper()} is {value!r}; it accepts {error}") from None


def from_environment(name: str) -> Any:
    return parse(name, os.environ.get(PREFIX + name.upper()))


def _parse_all(given: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {name: parse(name, value) for name, value in given.items()}
    return {name: value for name, value in parsed.items() if value is not None}


def no_such_setting(written: str, name: str, known: Sequence[str]) -> ValueError:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {PREFIX}{close[0]}?" if close else f"there are {', '.join(known)}"
    return ValueError(f"{written} is not a setting; {hint}")


def _check_names() -> None:
    known = [name.upper() for name in PARSERS]
    for variable in os.environ:
        name = variable.upper().removeprefix(PREFIX)
        if variable.upper().startswith(PREFIX) and (name not in known or not variable.isupper()):
            raise no_such_setting(variable, name, known)


def _read_token(path: str) -> str:
    def problem(what: str) -> ValueError:
        return ValueError(f"ZEROBAND_TOKEN_FILE is {path!r}, which {what}")

    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_TOKEN_FILE_BYTES + 1)
    except OSError as error:
        raise problem(f"cannot be read: {error.strerror}") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    token = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
    if not token:
        raise problem("is empty")
    if len(raw) > MAX_TOKEN_FILE_BYTES or "\ufffd" in token or not token.isprintable():
        raise problem("must hold the token alone, as one short line of text")
    return token


def _settle_token(given: dict[str, Any]) -> None:
    if "token_file" in given:
        token = _read_token(given.pop("token_file"))
        if given.setdefault("token", token) != token:
            raise ValueError("ZEROBAND_TOKEN and ZEROBAND_TOKEN_FILE differ; set only one")


def resolve(options: Options | None = None) -> Settings:
    _check_names()
    chosen = _parse_all({name: getattr(options, name, None) for name in PARSERS})
    overridden = {
        *chosen,
        *(("token", "token_file") if {"token", "token_file"} & {*chosen} else ()),
    }
    given = _parse_all(
        {name: os.environ.get(PREFIX + name.upper()) for name in PARSERS if name not in overridden}
    )
    given.update(chosen)
    _settle_token(given)
    return _with_defaults(given)


def _with_defaults(given: Mapping[str, Any]) -> Settings:
    """For the defaults that depend on other settings."""
    tune = given.get("tune", "auto" if given.keys().isdisjoint(TRAINING) else "fixed")
    defaults: dict[str, Any] = {"tune": tune, "buffers": "shared" if tune == "auto" else "local"}
    if given.get("mode", "diloco") != "diloco":
        defaults["codec"] = "fp32"
    elif tune == "auto":  # The tuner's first period has room for what is given.
        least = given.get("fragments", 1) * (given.get("overlap", 0) + 1)
        defaults["sync_every"] = Period(steps=max(Settings.sync_every.steps, least))
    return Settings(**{**defaults, **given}, given=frozenset(given))


def amend(settings: Settings, **changes: Any) -> Settings:
    decided = (field.name for field in dataclasses.fields(settings))
    follow = {"given", "tune", "buffers", *TRAINING} - settings.given
    kept = {name: getattr(settings, name) for name in decided if name not in follow}
    parsed = _parse_all(changes)
    amended = _with_defaults({**kept, **parsed})
    return dataclasses.replace(amended, given=settings.given | parsed.keys())


def short_name(variable: str) -> str:
    return variable.upper().removeprefix(PREFIX).lower()


def overruled(settings: Settings, changes: Mapping[str, str]) -> Settings:
    """With what `zeroband set` has changed, by variable. A tuned run stays tuned."""
    new = {short_name(variable): value for variable, value in changes.items()}
    freed = {name for name, value in new.items() if value == AUTO}
    kept = dataclasses.replace(settings, given=settings.given - freed | {"tune", "buffers"})
    amended = amend(kept, **{name: new[name] for name in new.keys() - freed})
    return dataclasses.replace(amended, given=(settings.given | new.keys()) - freed)
