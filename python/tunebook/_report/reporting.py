"""Writes the report on any logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook._errors import TunebookError
from tunebook._records import files
from tunebook._records.database import workload_key
from tunebook._records.sources import PathLike, Progress, damage, find_sources, load
from tunebook._report import page
from tunebook._report.annotations import Label, read_annotations
from tunebook._report.summary import summarize


@dataclass(frozen=True)
class Report:
    output: str
    records: int
    workloads: int
    warnings: tuple[str, ...]


def report(
    *paths: PathLike,
    output: PathLike,
    models: Sequence[Any] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: Any = None,
    rewrite: bool = True,
    strict: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write one self-contained HTML page about logs of any format.

    ``models`` give names, calls and FLOPs to the kernels of a database that another tool wrote.
    """
    sources, path = find_sources(paths), Path(output)
    loaded = load(sources, strict=strict, progress=progress)
    if any(path.resolve() == file.resolve() for source in loaded.sources for file in source.files):
        raise TunebookError(f"{output} is one of the logs. Name a new file, such as report.html.")
    annotations, warnings = read_annotations(loaded), damage(*loaded.bad_lines())
    if models:
        labels = _labels(models, target, shapes, rewrite)
        annotations.labels |= labels
        if labels.keys().isdisjoint(key for _, key in loaded.log.workloads()):
            warnings.append("no record is of the model's kernels; check --shape and --no-rewrite")
    summary = summarize(loaded, annotations)
    with files.Replacement() as replacement:
        text = page.render(summary, [str(given) for given in paths])
        replacement.write(path, [text.rstrip().encode()])
    return Report(str(output), summary.stats.records, summary.stats.workloads, tuple(warnings))


def _labels(models: Sequence[Any], target: Any, shapes: Any, rewrite: bool) -> dict[str, Label]:
    from tunebook._compiler.prepared import prepare_all
    from tunebook._tvm import targets
    from tunebook._tvm.workloads import workload_line

    kernels = prepare_all(models, targets.resolve(target), shapes, rewrite).kernels
    return {
        workload_key(workload_line(kernel.mod)): Label(kernel.name, kernel.weight, kernel.flops)
        for kernel in kernels
    }
