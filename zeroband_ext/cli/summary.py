"""A survey's headline figures in words, for `status` and the dashboard alike."""

from zeroband_ext._config.log import counted
from zeroband_ext._config.settings import short_name
from zeroband_ext.cli.survey import Json


def plan_text(plan: Json) -> str:
    if not plan:
        return "none yet"
    if plan["outer_lr"] is None:
        return f"gradients at every step, {plan['codec']}"
    text = (
        f"H {plan['sync_every']}, {counted(plan['fragments'], 'fragment')}, overlap "
        f"{plan['overlap']}, {plan['codec']}, outer rate {plan['outer_lr']:.3g} and momentum "
        f"{plan['outer_momentum']:.3g}; {'tuned' if plan['tune'] == 'auto' else 'fixed'}"
    )
    return f"{text} ({plan['reason']})" if plan["reason"] else text


def settings_text(survey: Json) -> str:
    """In a tuned run the training settings are only a start, and the plan has those in force."""
    tuned = survey["plan"].get("tune") == "auto"
    named = ((short_name(variable), value) for variable, value in survey["settings"].items())
    return " ".join(
        f"{n.upper()}={v}"
        for n, v in named
        if not (tuned and n in survey["plan"].keys() - {"tune"})
    )


def waits(survey: Json) -> list[str]:
    """An overlapped round is nearly always under way, and keeps nobody waiting."""
    is_hidden = survey["plan"].get("overlap") and survey["limit"]["kind"] == "compute"
    waiting = [*([] if is_hidden else [{**survey, "name": "the run"}]), *survey["islands"]]
    return [
        f"{each['name']} waits for {each['waiting_for']}" for each in waiting if each["waiting_for"]
    ]


def lines(survey: Json) -> dict[str, str]:
    """By their headings."""
    found = {"limit": survey["limit"]["text"], "plan": plan_text(survey["plan"])}
    if survey["model_values"]:
        found["shared"] = f"{survey['shared_values']:,} of {survey['model_values']:,} values"
    if (agreement := survey["agreement"]) is not None:
        found["agreement"] = f"{agreement:.2f} (1: the islands' updates are equal; 0: unrelated)"
    if survey["evicted"]:
        found["evicted"] = ", ".join(survey["evicted"])
    return found
