"""What limits a run now, and what would help: the first cause that a survey shows."""

from collections.abc import Iterator
from typing import Any

from zeroband_ext.cli.routes import rate_text

Json = dict[str, Any]
Limit = tuple[str, str]  # A kind for programs, and a sentence for people.

WORKING = ("training", "in a round", "in a call")
MUCH_WAITING = 0.05
SLOWER = 1.25
HIGH_AGREEMENT = 0.8
COARSE_CODECS = ("int4", "int2")


def _of_the_run(survey: Json) -> Iterator[Limit]:
    islands = survey["islands"]
    if survey["finished"]:
        yield "ended", "Nothing: the run has ended."
    if survey["stopping"]:
        yield "stopping", "The run is being stopped."
    if not survey["plan"]:
        awaited = next(filter(None, (each["waiting_for"] for each in islands)), "")
        yield "start", f"The run has not begun: it waits for {awaited or 'first optimizer steps'}."
    for route in survey["routes"]:
        if route["kind"] == "unreachable":
            pair = " and ".join(route["islands"])
            yield "route", f"{pair} cannot reach each other. Open ZEROBAND_PORT at one of them."
    for island in islands:
        name, state = island["name"], island["state"]
        if state in ("silent", "late"):
            yield "absent", f"{name} is {state}. See its log, or `zeroband evict` it."
    for island in islands:
        if island["state"] == "fetching state":
            yield "join", f"{island['name']} is fetching the model, which shares the rounds' links."


def _link(survey: Json, working: list[Json]) -> str:
    measured = [each for each in working if each["link_bytes_per_second"]]
    if not measured:
        return "The link"
    slowest = min(measured, key=lambda each: each["link_bytes_per_second"])
    return f"The link of {slowest['name']}, at {rate_text(slowest['link_bytes_per_second'])}"


def _of_training(survey: Json) -> Iterator[Limit]:
    plan, settings = survey["plan"], survey["settings"]
    working = [each for each in survey["islands"] if each["state"] in WORKING]
    timed = sorted((each for each in working if each["step_seconds"]), key=_step_seconds)
    if len(working) == 1:
        yield "one_island", f"Only {working[0]['name']} is training. Add an island."
    if not timed:
        yield "unknown", "Not known until a few rounds have been held."
        return
    ratio = _step_seconds(timed[-1]) / _step_seconds(timed[0])
    slow = (
        f"{timed[-1]['name']}, whose steps take {ratio:.1f} times as long as the fastest island's"
    )
    least, most = (extreme(each["waiting_share"] for each in timed) for extreme in (min, max))
    diloco = settings.get("ZEROBAND_MODE") == "diloco"
    if ratio > SLOWER and most - least > max(MUCH_WAITING, least):
        remedy = "`zeroband set SYNC_EVERY=60s`, as a time, lets it take fewer steps."
        remedy = remedy if diloco and plan["tune"] == "fixed" else "Speed it up, or evict it."
        yield "slow_island", f"{slow}: the others wait {most:.0%} of their time. {remedy}"
    if least > MUCH_WAITING:
        remedy = "Send less or overlap it, with `zeroband set SYNC_EVERY=`, `CODEC=` or `OVERLAP=`."
        remedy = remedy if diloco else "ZEROBAND_MODE=diloco needs far less of it."
        yield (
            "link",
            f"{_link(survey, working)}: all wait {least:.0%} of their time or more. {remedy}",
        )
    if plan["codec"] in COARSE_CODECS and settings["ZEROBAND_CODEC"] not in COARSE_CODECS:
        yield (
            "link",
            (
                f"{_link(survey, working)}: nobody waits, but rounds fit only in {plan['codec']}. "
                "A faster one would lower the loss a little."
            ),
        )
    if ratio > SLOWER:
        yield "slow_island", f"{slow}. It holds nobody up; a faster one would add more steps."


def _step_seconds(island: Json) -> float:
    return float(island["step_seconds"])


def _compute(agreement: float | None) -> Limit:
    if agreement is None:
        return "compute", "Compute: nobody waits. Faster steps or another island would help."
    if agreement > HIGH_AGREEMENT:
        return "compute", (
            "Compute. The islands' updates are much alike, so another island would add little now; "
            "check that their data differ."
        )
    return "compute", "Compute. The islands' updates differ, so another island would help."


def limit_of(survey: Json) -> Json:
    kind, text = (
        next(_of_the_run(survey), None)
        or next(_of_training(survey), None)
        or _compute(survey["agreement"])
    )
    return {"kind": kind, "text": text}
