"""The page's first part: how fast a model is now, beside its default, and where its time goes."""

from collections.abc import Sequence
from typing import NamedTuple

from tunebook._records.notes import KernelInModel, ModelTimes
from tunebook._report.markup import bar, facts, text
from tunebook._units import counted, duration

_MOST_ROWS = 9


class Part(NamedTuple):
    """The part of one run that goes to a kernel, or to several small ones."""

    name: str
    calls: int
    tuned_s: float
    default_s: float


def parts_of(kernels: Sequence[KernelInModel]) -> list[Part]:
    """Return the largest first. The last holds all that have no row of their own."""
    parts = [Part(k.name, k.calls, k.calls * k.tuned_s, k.calls * k.default_s) for k in kernels]
    parts.sort(key=lambda part: -part.tuned_s)
    if len(parts) <= _MOST_ROWS:
        return parts
    rest = parts[_MOST_ROWS - 1 :]
    others = Part(
        counted(len(rest), "other kernel"),
        sum(part.calls for part in rest),
        sum(part.tuned_s for part in rest),
        sum(part.default_s for part in rest),
    )
    return [*parts[: _MOST_ROWS - 1], others]


def render_model(times: ModelTimes) -> str:
    how = f"The whole model, tuned and not, timed in turns: {counted(times.runs, 'run')} of each"
    if times.threads:
        how += f", with {counted(times.threads, 'thread')}"
    if times.date:
        how += f", on {text(times.date[:10])}"
    headline = {
        "for a run, now": duration(times.tuned_s),
        "with default schedules": duration(times.default_s),
        "as fast as by default": f"{times.speedup:.2f}&times;",
    }
    return (
        f'<section class="model"><h2>{text(times.name, 160)}</h2><p>{how}.</p>'
        f"{facts(headline)}{_breakdown(parts_of(times.kernels))}</section>"
    )


def _breakdown(parts: Sequence[Part]) -> str:
    total_s = sum(part.tuned_s for part in parts)
    if not total_s:
        return ""
    longest_s = max(max(part.tuned_s, part.default_s) for part in parts)
    rows = (
        f'<tr><th title="{text(part.name, 200)}">{text(part.name, 200)}'
        f'<td class="minor">{part.calls:,}<td class="pair">{bar(part.tuned_s / longest_s)}'
        f"{bar(part.default_s / longest_s, kind='before')}<td>{part.tuned_s / total_s:.1%}"
        f"<td>{duration(part.tuned_s)}<td>{duration(part.default_s)}"
        for part in parts
    )
    head = (
        '<tr><th>Kernel<td class="minor">Calls<td class="pair"><td>Share'
        '<td><span class="key"></span>Now<td><span class="key before"></span>Default'
    )
    return (
        "<figure><figcaption>Where its time goes</figcaption>"
        f'<table class="parts"><thead>{head}<tbody>{"".join(rows)}</table></figure>'
    )
