"""Distill, merge and split: new logs made of the very lines of old ones."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tunebook._errors import TunebookError
from tunebook._records import files, notes
from tunebook._records.destination import Copier, Destination
from tunebook._records.excerpts import load_on
from tunebook._records.records import check_top, parse_target
from tunebook._records.repairing import keep_damaged_lines
from tunebook._records.sources import (
    BadLine,
    Loaded,
    PathLike,
    Progress,
    column,
    find_sources,
    load,
)

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class Written:
    """What a rewrite or an export did."""

    outputs: list[str]
    records: int  # that were read
    written: int
    left_out: int  # MetaSchedule records with no workload file, which the output could not take
    bad_lines: int
    skipped: list[BadLine]  # the first thousand of the bad lines
    ignored: list[str]  # files in folders that are not logs


def report(loaded: Loaded, outputs: Sequence[Path], written: int, left_out: int = 0) -> Written:
    count, skipped = loaded.bad_lines()
    records = sum(loaded.statuses())
    return Written([*map(str, outputs)], records, written, left_out, count, skipped, loaded.ignored)


def _rewrite(
    paths: Sequence[PathLike],
    output: PathLike,
    top: int | None,
    strict: bool,
    progress: Progress | None,
    executor: "Executor | None" = None,
) -> Written:
    inputs, to = find_sources(paths), Destination(output)
    with contextlib.ExitStack() as stack:
        if to.workloads.exists():
            stack.enter_context(files.locked(to.folder))
            files.finish_replacing(to.workloads, to.records)
        replacement = stack.enter_context(to.replacement())
        held = to.held()
        # Ties go to the earlier record, so each order makes a second run change nothing.
        ordered = held + inputs if top is None else inputs + held
        sources = {source.path.resolve(): source for source in ordered}
        # What the output holds counts as named: it must not be passed over and then replaced.
        sources |= {source.path.resolve(): source for source in held}
        loaded = load_on(
            executor, list(sources.values()), top=top, strict=strict, progress=progress
        )
        log, copier = loaded.log, Copier(loaded)
        if top is None:
            written = copier.write(replacement, to, log.distinct_rows(), range(log.module_count()))
        else:
            # Even with no success to keep, a database is distilled into a database.
            to.is_folder |= log.module_count() > 0 and not to.path.exists()
            modules = range(0 if len(log) else log.module_count())
            written = copier.write(replacement, to, range(len(log)), modules, lambda note: False)
        for source in held if loaded.bad_lines()[0] else ():
            keep_damaged_lines(replacement, source)
    return report(loaded, [to.path], written, copier.left_out)


def distill(
    *paths: PathLike,
    output: PathLike,
    top: int = 1,
    strict: bool = False,
    progress: Progress | None = None,
    executor: "Executor | None" = None,
) -> Written:
    """Keep the ``top`` records of each workload and target, of ``paths`` and of ``output``.

    Lines are copied byte for byte and keep their order, so every query for the best record has
    the same answer afterwards. ``output`` may be one of the inputs. It is a file for AutoTVM and
    Ansor records and a folder for MetaSchedule's, and it is replaced atomically.
    """
    check_top(top)
    return _rewrite(paths, output, top, strict, progress, executor)


def merge(
    *paths: PathLike, output: PathLike, strict: bool = False, progress: Progress | None = None
) -> Written:
    """Add to ``output`` every record of ``paths`` that it lacks, failures included.

    Repeated lines are dropped. MetaSchedule records are renumbered to match one workload file.
    """
    return _rewrite(paths, output, None, strict, progress)


def _has_target(target: str | None, note: notes.Note) -> bool:
    fields = note.fields()
    return bool(fields and target in (None, parse_target(fields.get("target") or "").text))


def split(
    *paths: PathLike,
    output: PathLike,
    by: Literal["workload", "target"] = "workload",
    strict: bool = False,
    progress: Progress | None = None,
) -> Written:
    """Write the records of each workload, or of each target, to a log of its own.

    The logs are numbered in order of first appearance, in the folder ``output``.
    None that exists is replaced.
    """
    if by not in ("workload", "target"):
        raise TunebookError(f"Logs are split by 'workload' or by 'target', not by {by!r}.")
    loaded = load(find_sources(paths), strict=strict, progress=progress)
    log, copier = loaded.log, Copier(loaded)
    groups = defaultdict(list)
    for row, group in enumerate(column(log, by)):
        groups[group].append(row)
    module_of = column(log, "module")
    width = max(3, len(str(len(groups) - 1)))
    outputs, written = [], 0
    with files.Replacement() as replacement:
        for number, rows in enumerate(groups.values()):
            _, _, _, workload, target, *_ = log.row(rows[0])
            words = re.findall(r"[A-Za-z0-9_]+", workload if by == "workload" else target)
            name = "-".join([f"{number:0{width}}", *words])[:64].rstrip("-")
            is_database = any(module_of[row] >= 0 for row in rows)
            path = Path(output, name if is_database else f"{name}.json")
            if path.exists():
                raise TunebookError(f"{path} exists already. Split into an empty folder.")
            belongs = functools.partial(_has_target, target if by == "target" else None)
            written += copier.write(replacement, Destination(path), rows, (), belongs)
            outputs.append(path)
    return report(loaded, outputs, written, copier.left_out)
