"""Writes the report on any logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunebook._records import choices, files
from tunebook._records.loading import Loaded
from tunebook._records.plans import StoredPlan
from tunebook._records.sources import PathLike, damage
from tunebook._report import page
from tunebook._report.annotations import Label, read_annotations
from tunebook._report.summary import summarize


@dataclass(frozen=True)
class Report:
    output: str
    records: int
    workloads: int
    warnings: tuple[str, ...]


def write_report(
    loaded: Loaded, names: Sequence[str], output: PathLike, labels: Mapping[str, Label]
) -> Report:
    """Write the page on the logs called ``names``. ``labels`` are a model's kernels, by key."""
    annotations, warnings = read_annotations(loaded), damage(*loaded.bad_lines())
    annotations.labels |= labels
    if labels and labels.keys().isdisjoint(workload.key for workload in loaded.log.workloads()):
        warnings.append("no record is of the model's kernels; check --shape and --no-rewrite")
    summary = summarize(loaded, annotations)
    with files.Replacement() as replacement:
        html = page.render(summary, names, _plans(loaded))
        replacement.write(Path(output), [html.rstrip().encode()])
    return Report(str(output), summary.stats.records, summary.stats.workloads, tuple(warnings))


def _plans(loaded: Loaded) -> list[StoredPlan]:
    """Return the latest plan for each model, target and budget."""
    paths = choices.files_at(source.path for source in loaded.sources if source.workloads)
    lines = (line for path in paths for line in choices.parse(path.read_bytes()))
    plans = (line for line in lines if isinstance(line, StoredPlan))
    return list({(p.model, str(p.target), p.max_error): p for p in plans}.values())
