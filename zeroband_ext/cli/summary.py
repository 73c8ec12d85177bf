"""A survey's headline figures in words, for `status` and the dashboard alike."""

from zeroband_ext._config.log import counted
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
