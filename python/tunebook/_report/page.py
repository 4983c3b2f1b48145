"""Lays a summary out as one page, with no script and nothing to fetch."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

from tunebook._core import __version__
from tunebook._records.plans import StoredPlan
from tunebook._report.charts import bands, chart, colour, sparkline
from tunebook._report.markup import bar, bars, cards, facts, text
from tunebook._report.plans import render_plan
from tunebook._report.runs import MOST_BANDS, Comparison
from tunebook._report.summary import PAUSE_S, KernelRow, Section, Summary
from tunebook._report.whole_model import render_model
from tunebook._units import counted, duration

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(summary: Summary, paths: Sequence[str], plans: Sequence[StoredPlan] = ()) -> str:
    stats, sections = summary.stats, summary.sections
    names = text(", ".join(paths), 200)
    style = resources.files(__package__).joinpath("style.css").read_text()
    notices = []
    if stats.bad_lines:
        notices.append(f"{counted(stats.bad_lines, 'damaged line')} skipped.")
    if hidden := len(stats.by_target) - len(sections):
        notices.append(f"The {counted(hidden, 'target')} with the fewest records are not shown.")
    failures = dict(stats.failures)
    for reason, count in stats.unrecorded.items():
        failures[reason] = failures.get(reason, 0) + count
    overview = [
        bars("Where the workers' time went", summary.seconds, _long_duration),
        bars("Failures by reason", failures, "{:,}".format, "bad"),
    ]
    is_single = len(sections) == 1
    links = (f'<a href="#target-{at}">{_title(own)}</a>' for at, own in enumerate(sections))
    targets = f"<figure><figcaption>Targets</figcaption><nav>{''.join(links)}</nav></figure>"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<link rel="icon" href="data:,"><title>Tuning report: {names}</title>',
            f"<style>{style}</style>",
            f"<h1>Tuning report</h1><p>{names} &middot; tunebook {__version__}</p>",
            *(f"<p>{notice}</p>" for notice in notices),
            _opening(summary, "".join(map(render_plan, plans))),
            facts(_totals(summary)),
            _shares(summary),
            cards([*overview, targets] if len(sections) > 1 else []),
            *(_section(at, own, overview if is_single else []) for at, own in enumerate(sections)),
            "</html>\n",
        ]
    )


def _long_duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:,.1f} {unit}"


def _opening(summary: Summary, plans: str) -> str:
    """Say how fast the models are, or else that these logs cannot tell."""
    if summary.models:
        return "".join(map(render_model, summary.models)) + plans + "<h2>The search</h2>"
    return plans + (
        "<p>These logs hold no timing of a whole model, so the times here are of single kernels "
        "and need not add up to a model's. <code>tunebook profile</code> times a library's.</p>"
    )


def _totals(summary: Summary) -> dict[str, str]:
    stats, sections = summary.stats, summary.sections
    totals = {}
    if len(sections) == 1 and not summary.models:
        if sections[0].by_trial:
            totals["sum of best times"] = duration(sections[0].by_trial[-1][1])
        if compared := [(k.share, k.gain) for k in sections[0].kernels if k.share and k.gain]:
            gain = sum(share * gain for share, gain in compared) / sum(s for s, _ in compared)
            totals["as fast as by default"] = f"{gain:.2f}&times;"
    totals |= {"trials": f"{stats.records:,}", "failed": f"{stats.failed:,}"}
    totals["kernel" if stats.workloads == 1 else "kernels"] = f"{stats.workloads:,}"
    if len(stats.by_target) > 1:
        totals["targets"] = f"{len(stats.by_target):,}"
    elif sections and sections[0].by_time:
        totals["of tuning"] = _long_duration(sections[0].by_time[-1][0])
    return totals


def _shares(summary: Summary) -> str:
    """Stand in for a model's own breakdown, where the kernels' calls are known."""
    if summary.models or len(summary.sections) != 1:
        return ""
    shares: dict[str, float] = defaultdict(float)
    for kernel in summary.sections[0].kernels:
        if kernel.weight and kernel.share:
            shares[kernel.name] += kernel.share
    return cards([bars("Where the kernels' time goes", shares, "{:.1%}".format, "named")])


def _title(section: Section) -> str:
    return text(section.target or "No target", 160)


def _section(number: int, section: Section, overview: list[str]) -> str:
    is_weighted = any(kernel.weight for kernel in section.kernels)
    notes = [f"{counted(section.records, 'trial')} of {counted(section.kernel_count, 'kernel')}."]
    if section.by_trial and section.kernel_count > 1:
        how = "for every call" if is_weighted else "once"
        notes.append(f"Curves add up each kernel's best so far, or its first time, {how}.")
    if section.mixes_timings:
        notes.append("Its records were timed in several ways, whose times do not compare exactly.")
    if section.by_time:
        notes.append(f"Pauses of over {PAUSE_S / 60:g} minutes are left out.")
    # Runs that are compared did not follow one another, so one curve over all would mean nothing.
    compared = {key for own in section.comparisons for key, _ in own.kernels}
    is_compared = len(compared) == section.kernel_count
    charts = [
        chart(curve, f"Best time against {axis}", is_time=axis == "wall time")
        for curve, axis in ((section.by_trial, "trials"), (section.by_time, "wall time"))
        if curve and not is_compared
    ]
    origins = bars("Where the best schedules came from", section.origins, "{:,}".format)
    hidden = section.kernel_count - len(section.kernels)
    rest = (
        f"<p>And {counted(hidden, 'more kernel')}; <code>tunebook stats --all</code> lists all.</p>"
    )
    return (
        f'<h2 id="target-{number}">{_title(section)}</h2><p>{" ".join(notes)}</p>'
        f"{''.join(map(_comparison, section.comparisons))}"
        f"{cards(charts)}{cards([*overview, origins])}{_kernels(section.kernels)}"
        f"{rest if hidden else ''}"
    )


def _comparison(comparison: Comparison) -> str:
    shown, kernels = comparison.contenders[:MOST_BANDS], comparison.kernels
    subject = text(_short(kernels[0][1]), 80) if len(kernels) == 1 else f"{len(kernels):,} kernels"
    axes = {
        "trials": {n: own.by_trial for n, own in enumerate(shown)},
        "wall time": {n: own.by_time for n, own in enumerate(shown) if own.by_time},
    }
    charts = [
        bands(drawn, f"Best time against {axis}", is_time=axis != "trials")
        for axis, drawn in axes.items()
        if drawn
    ]
    rows = [
        f'<tr><th><span class="key" {colour(number)}></span>{text(own.name, 120)}'
        f"<td>{own.runs}<td>{own.trials:,.0f}"
        + "".join(f"<td>{duration(own.by_trial[-1][n])}" for n in (2, 1, 3))
        for number, own in enumerate(shown)
    ]
    hidden = len(comparison.contenders) - len(shown)
    return (
        f"<h3>{sum(own.runs for own in comparison.contenders):,} searches "
        f"of {subject}</h3><p>A line is the median of a tuner's seeds, and its band goes from "
        f"the best to the worst.{f' The {hidden} slowest are left out.' if hidden else ''}</p>"
        f'{cards(charts)}<figure><table class="parts"><thead><tr><th>Search<td>Runs<td>Trials'
        f"<td>Median<td>Best<td>Worst<tbody>{''.join(rows)}</table></figure>"
    )


class _Column(NamedTuple):
    title: str
    style: str
    #: Gives markup, or something false where the log has no data.
    cell: Callable[[KernelRow], object]


def _kernels(kernels: list[KernelRow]) -> str:
    largest = max((kernel.share or 0 for kernel in kernels), default=0)

    def share(k: KernelRow) -> object:
        return k.share and f"{bar(k.share / largest, '64px')}<span>{k.share:.1%}</span>"

    columns = [
        _Column("Kernel", "name", lambda k: text(_short(k.name), 200)),
        _Column("Calls", "", lambda k: k.weight and f"{k.weight:g}"),
        _Column("Best", "wide", lambda k: duration(k.best_s) if k.best_s else "failed"),
        _Column("Share", "share", share),
        _Column(
            "GFLOP/s", "", lambda k: k.flops and k.best_s and f"{k.flops / k.best_s / 1e9:,.1f}"
        ),
        _Column("Over default", "wide", lambda k: k.gain and f"{k.gain:.2f}&times;"),
        _Column("Trials", "", lambda k: f"{k.trials:,}"),
        _Column("Failed", "", lambda k: k.failed and f"{k.failed:,}"),
        _Column("Progress", "wide", lambda k: sparkline(k.curve)),
        _Column("Found by", "wide", lambda k: k.origin and text(k.origin, 11)),
    ]
    cells = [[column.cell(kernel) or "" for column in columns] for kernel in kernels]
    used = [at for at in range(len(columns)) if any(row[at] for row in cells)]

    def line(row: Sequence[object]) -> str:
        return "".join(f'<span class="{columns[at].style}">{row[at]}</span>' for at in used)

    rows = (
        f"<details><summary>{line(row)}</summary>{_details(kernel)}</details>"
        for kernel, row in zip(kernels, cells, strict=True)
    )
    head = line([column.title for column in columns])
    return f'<div class="kernels"><div class="head">{head}</div>\n' + "\n".join(rows) + "</div>"


def _short(key: str) -> str:
    """Put a key's sizes where they can be seen: drop its punctuation, and cut a long hash."""

    def words(value: Any) -> list[str]:
        if not isinstance(value, list):
            return [] if value in ("TENSOR", "float32", None) else [str(value)]
        if value and all(type(size) is int for size in value):
            return ["\u00d7".join(map(str, value))]
        return [word for item in value for word in words(item)]

    try:
        return re.sub(r"([0-9a-f]{8})[0-9a-f]{8,}", r"\1", "  ".join(words(json.loads(key)))) or key
    except (ValueError, RecursionError):
        return key


def _details(kernel: KernelRow) -> str:
    facts = {
        "Kernel": kernel.name != kernel.key and kernel.name,
        "Workload": kernel.key,
        "Record": kernel.place,
        "Taken from": kernel.donor,
        "Decisions": kernel.decisions,
    }
    terms = "".join(f"<dt>{name}<dd>{text(value)}" for name, value in facts.items() if value)
    schedule = f"<pre>{text(kernel.schedule, 40_000)}</pre>" if kernel.schedule else ""
    return f"<dl>{terms}</dl>{schedule}"
