"""Reads logs, names their kernels after a model's if one is given, and has the page written."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunebook._records.database import workload_key
from tunebook._records.loading import Progress, load
from tunebook._records.outputs import check_output
from tunebook._records.sources import PathLike, find_sources
from tunebook._report.annotations import Label
from tunebook._report.reporting import Report, write_report


def report(
    *paths: PathLike,
    output: PathLike,
    models: Sequence[Any] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    target: Any = None,
    rewrite: bool = True,
    strict: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write one self-contained HTML page about logs of any format.

    ``models`` give names, calls and FLOPs to the kernels of a database that another tool wrote.
    """
    check_output(output, [*paths, *_files_of(models)] if models else paths)
    loaded = load(find_sources(paths), strict=strict, progress=progress)
    labels = _labels(models, paths, target, shapes, rewrite, dims) if models else {}
    return write_report(loaded, [str(path) for path in paths], output, labels)


def _files_of(models: Sequence[Any]) -> Iterable[PathLike]:
    # A report without models needs no TVM, which takes seconds to import.
    from tunebook._compiler.frontend.models import files_of

    return files_of(models)


def _labels(
    models: Sequence[Any],
    paths: Sequence[PathLike],
    target: Any,
    shapes: Any,
    rewrite: bool,
    dims: Any,
) -> dict[str, Label]:
    from tunebook._compiler.prepared import prepare_all
    from tunebook._dispatch.graph_choices import GraphChoices
    from tunebook._tvm import targets
    from tunebook._tvm.workloads import workload_line

    resolved = targets.resolve(target)
    answers = GraphChoices(resolved, sources=paths)
    kernels = prepare_all(models, resolved, shapes, rewrite, dims, answers).kernels
    return {
        workload_key(workload_line(kernel.mod)): Label(kernel.name, kernel.weight, kernel.flops)
        for kernel in kernels
    }
