"""The training settings, in the core's terms."""

from zeroband_ext._config.settings import Settings
from zeroband_ext._session.session import Json


def policy_of(settings: Settings) -> Json:
    """A `Policy` of csrc/protocol/state_version.h."""
    codecs = {"codec_up": settings.codec, "codec_down": settings.codec}
    if settings.mode != "diloco":
        return {**codecs, "period_steps": 1, "overlap": int(settings.mode == "dpu")}
    return {
        **codecs,
        "period_steps": settings.sync_every.steps,
        "period_seconds": settings.sync_every.seconds,
        "fragments": settings.fragments,
        "overlap": settings.overlap,
        "lr": settings.outer_lr,
        "momentum": settings.outer_momentum,
    }
