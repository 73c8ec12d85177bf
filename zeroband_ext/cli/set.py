"""`zeroband set`"""

import argparse
from collections.abc import Sequence

from zeroband_ext._config import settings as _settings
from zeroband_ext._config.settings import AUTO, PREFIX, Settings, short_name
from zeroband_ext._training.policy import changes_in, policy_of
from zeroband_ext.cli import orders
from zeroband_ext.cli.survey import Json, Surveyor, settings_in

CHANGEABLE = [name for name in _settings.TRAINING if name != "mode"]
GIVEN_AS = {"sync_every": "period", "outer_lr": "lr", "outer_momentum": "momentum"}


def _parse(words: Sequence[str]) -> dict[str, str]:
    """By variable, each value as the run shows it."""
    changes: dict[str, str] = {}
    for word in words:
        written, equals, value = (part.strip() for part in word.partition("="))
        name = short_name(written.replace("-", "_"))
        name = "sync_every" if name == "h" else name
        if not (equals and written and value):
            raise ValueError(f"{word!r} is not NAME=VALUE, as in SYNC_EVERY=60")
        if name not in _settings.PARSERS:
            raise _settings.no_such_setting(written, name.upper(), [n.upper() for n in CHANGEABLE])
        variable = PREFIX + name.upper()
        if name not in CHANGEABLE:
            raise ValueError(
                f"{variable} cannot change while a run lives; these can: "
                f"{', '.join(CHANGEABLE).upper()}"
            )
        value = AUTO if value.lower() == AUTO else str(_settings.parse(name, value))
        if changes.setdefault(variable, value) != value:
            raise ValueError(f"{variable} is given twice, as {changes[variable]} and {value}")
    return changes


def _check_and_apply(raw: Json, changes: dict[str, str]) -> Settings:
    """The run's settings, with all changes since its launch."""
    shown, policy = settings_in(raw), raw["policy"]
    mode, tuned = shown[f"{PREFIX}MODE"], policy["tuned"]
    for variable, value in changes.items():
        if variable not in shown:
            raise ValueError(f"{variable} belongs to ZEROBAND_MODE=diloco, and the mode is {mode}")
        if value == AUTO and not tuned:
            raise ValueError(f"{variable} can be {AUTO} only in a tuned run, and this one is fixed")
    given = {
        variable: value
        for variable, value in shown.items()
        if (name := short_name(variable)) in CHANGEABLE
        and (not tuned or policy["given"][GIVEN_AS.get(name, name)])
    }
    bare = Settings(mode=mode, tune="auto" if tuned else "fixed", given=frozenset({"mode"}))
    return _settings.overruled(bare, given | changes)


def main(arguments: argparse.Namespace) -> int:
    new = _parse(arguments.settings)
    surveyor = Surveyor(arguments.address)
    if not (raw := surveyor.request())["policy"]:
        raise ValueError("the run has not begun to train; give its islands those settings instead")
    before = orders.latest(raw, "set")
    before = before if before and before["scope"] == raw["state"]["history"] else None
    changes = (changes_in(before["amendment"]) if before else {}) | new
    amendment = {
        "settings": [{"name": name, "value": value} for name, value in changes.items()],
        "policy": policy_of(_check_and_apply(raw, changes)),
    }
    order = orders.new_order("set", amendment=amendment, follows=before["id"] if before else 0)
    raw = orders.give(surveyor, order)
    # A round that is under way or due has its plan already.
    first = raw["state"]["round"] + (1 if raw["state"]["amendment"]["id"] == order["id"] else 2)
    print(f"from round {first} on: {' '.join(f'{name}={value}' for name, value in new.items())}")
    return 0
