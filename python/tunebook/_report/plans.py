"""The page's part on number formats: each plan's speed against its error, and the wide layers."""

from tunebook._records.plans import StoredPlan
from tunebook._report.charts import scatter
from tunebook._report.markup import bars, cards, facts, text
from tunebook._units import counted, percent

_MOST_ROWS = 40


def render_plan(plan: StoredPlan) -> str:
    # Float32 comes first, unless it is the plan that was kept.
    float32_s = plan.tried[0 if plan.formats else -1][1]
    points = [(error, float32_s / seconds) for error, seconds in plan.tried]
    inputs = counted(plan.samples, "held-out sample") if plan.samples else "made-up inputs"
    headline = {
        "error": percent(plan.error),
        "allowed": percent(plan.max_error),
        "as fast as float32, by its layers' times": f"{points[-1][1]:.2f}&times;",
    }
    shares = {name: share for name, share in plan.shares.items() if share}
    figures = [
        scatter(points, plan.max_error, "Speed over float32 against error, for each plan tried"),
        bars("Share of the arithmetic", shares, "{:.1%}".format),
    ]
    return (
        f'<section class="plan"><h2>Number formats of {text(plan.name, 160)}</h2>'
        f"<p>Errors were measured against {text(plan.reference, 40)}, on {inputs}. "
        "The filled point is the plan that was kept.</p>"
        f"{facts(headline)}{cards(figures)}{_wide_layers(plan)}</section>"
    )


def _wide_layers(plan: StoredPlan) -> str:
    if not plan.wide:
        return ""
    rows = [
        f'<tr><th title="{text(node, 200)}">{text(node, 200)}<td>{text(name, 20)}'
        for node, name in plan.wide.items()
    ]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 1 :] = [f"<tr><th>and {len(rows) - _MOST_ROWS + 1} more<td>"]
    return (
        "<figure><figcaption>Layers that had to stay wide</figcaption>"
        f'<table class="parts"><tbody>{"".join(rows)}</table></figure>'
    )
