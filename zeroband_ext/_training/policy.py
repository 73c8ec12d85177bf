"""The training settings in the core's terms, and the plan in force in the user's."""

import json

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import Period
from zeroband_ext._session.session import Json

# Where the tuner chooses, the model has this many fragments, and a round takes several. It divides
# evenly into most counts of rounds.
TUNED_FRAGMENTS = 24
_GIVEN = {"period": "sync_every", "lr": "outer_lr", "momentum": "outer_momentum"}


def tunes_fragments(settings: Settings) -> bool:
    return settings.tuned and "fragments" not in settings.given


def amendment_of(schedule: _core.Schedule) -> Json:
    """An `Amendment` of csrc/protocol/plan.h."""
    amendment: Json = json.loads(schedule.save())["version"]["amendment"]
    return amendment


def changes_in(amendment: Json) -> dict[str, str]:
    return {each["name"]: each["value"] for each in amendment["settings"]}


def policy_of(settings: Settings) -> Json:
    """A `Policy` of csrc/protocol/plan.h."""
    # The mean has no error feedback, so it needs more than two bits.
    down = "int4" if settings.codec == "int2" else settings.codec
    codecs = {"codec_up": settings.codec, "codec_down": down}
    if settings.mode != "diloco":
        return {**codecs, "period_steps": 1, "overlap": int(settings.mode == "dpu")}
    names = {**_GIVEN, **{name: name for name in ("fragments", "overlap", "codec", "tune")}}
    return {
        **codecs,
        "period_steps": settings.sync_every.steps,
        "period_seconds": settings.sync_every.seconds,
        "fragments": TUNED_FRAGMENTS if tunes_fragments(settings) else settings.fragments,
        "overlap": settings.overlap,
        "lr": settings.outer_lr,
        "momentum": settings.outer_momentum,
        "tuned": settings.tuned,
        "given": {key: name in settings.given for key, name in names.items()},
    }


def describe_plan(mode: str, policy: Json, version: Json) -> Json:
    """The plan in force under a `Policy`, at a `StateVersion`."""
    steps, tuning = policy["period_steps"], version["tuning"]
    choice = tuning["choice"]
    tuned = policy["tuned"] and not tuning["pinned"]
    rates = version["plan"] if tuned else policy
    plan = {
        "tune": "auto" if tuned else "fixed",
        "sync_every": steps or str(Period(seconds=policy["period_seconds"])),
        "fragments": choice["rounds"] if policy["tuned"] else policy["fragments"],
        "overlap": policy["overlap"] if mode == "diloco" else 0,
        "codec": policy["codec_up"],
        # Each is a float32 in the core.
        "outer_lr": float(f"{rates['lr']:.7g}") if mode == "diloco" else None,
        "outer_momentum": float(f"{rates['momentum']:.7g}") if mode == "diloco" else None,
        "own_pace": not steps,
        "reason": "the run comes from a checkpoint of format 1" if tuning["pinned"] else "",
    }
    if not tuned:
        return plan
    return plan | {
        "sync_every": choice["period"] if steps else plan["sync_every"],
        "overlap": choice["overlap"],
        "codec": choice["codec_up"],
        "outer_lr": round(rates["lr"], 6),
        "outer_momentum": round(rates["momentum"], 6),
        "own_pace": choice["own_pace"],
        "reason": tuning["reason"],
    }


def plan_in_force(settings: Settings, schedule: _core.Schedule | None) -> Json:
    """For `status().plan`. There is no schedule before the first step."""
    schedule = schedule or _core.DiLoCoSchedule(json.dumps(policy_of(settings)), 0, "")
    version = json.loads(schedule.save())["version"]
    return describe_plan(settings.mode, json.loads(schedule.policy), version)
