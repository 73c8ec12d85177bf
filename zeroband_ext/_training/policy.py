"""The training settings in the core's terms, and the plan in force in the user's."""

import json

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._session.session import Json

# Where the tuner chooses, the model has this many fragments, and a round takes several. It divides
# evenly into most counts of rounds.
TUNED_FRAGMENTS = 24
_GIVEN = {"period": "sync_every", "lr": "outer_lr", "momentum": "outer_momentum"}


def tunes_fragments(settings: Settings) -> bool:
    return settings.tuned and "fragments" not in settings.given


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


def plan_in_force(settings: Settings, schedule: _core.Schedule | None) -> Json:
    """For `status().plan`. There is no schedule before the first step."""
    period = settings.sync_every
    plan = {
        "tune": "auto" if settings.tuned else "fixed",
        "sync_every": 1 if settings.mode != "diloco" else period.steps or str(period),
        "fragments": settings.fragments,
        "overlap": settings.overlap,
        "codec": settings.codec,
        "outer_lr": settings.outer_lr if settings.mode == "diloco" else None,
        "outer_momentum": settings.outer_momentum if settings.mode == "diloco" else None,
        "own_pace": not period.steps,
        "reason": "",
    }
    if not settings.tuned:
        return plan
    schedule = schedule or _core.DiLoCoSchedule(json.dumps(policy_of(settings)), 0, "")
    if schedule.pinned:
        return {**plan, "tune": "fixed", "reason": "the run comes from a checkpoint of format 1"}
    version = json.loads(schedule.save())["version"]
    choice = version["tuning"]["choice"]
    return plan | {
        "sync_every": choice["period"] if period.steps else plan["sync_every"],
        "fragments": choice["rounds"],
        "overlap": choice["overlap"],
        "codec": choice["codec_up"],
        "outer_lr": round(version["plan"]["lr"], 6),
        "outer_momentum": round(version["plan"]["momentum"], 6),
        "own_pace": choice["own_pace"],
        "reason": version["tuning"]["reason"],
    }
