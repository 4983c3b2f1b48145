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
from tunebook._records import files, locks, notes
from tunebook._records.copier import Copier
from tunebook._records.destination import Destination, locked_destination
from tunebook._records.excerpts import load_on
from tunebook._records.loading import Loaded, Progress, column, load
from tunebook._records.records import check_top, parse_target
from tunebook._records.rejects import set_aside
from tunebook._records.sources import PathLike, Source, find_sources
from tunebook._rows import BadLine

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
    rejected: list[str]  # the files in which the output's own damaged lines were set aside


def written_from(
    loaded: Loaded,
    outputs: Sequence[Path],
    written: int,
    left_out: int = 0,
    rejected: Sequence[Path] = (),
) -> Written:
    damage = loaded.bad_lines()
    return Written(
        outputs=[*map(str, outputs)],
        records=sum(loaded.statuses()),
        written=written,
        left_out=left_out,
        bad_lines=damage.total,
        skipped=damage.listed,
        ignored=loaded.ignored,
        rejected=[*map(str, rejected)],
    )


def _set_damage_aside(replacement: files.Replacement, loaded: Loaded, held: Source) -> list[Path]:
    # A table made of excerpts has not seen the damaged lines.
    log = load([held], top=0).log if loaded.counts else loaded.log
    paths = [path for path in (held.workloads, held.path) if path]
    return [
        rejected
        for path in paths
        for rejected in set_aside(replacement, path, log.damaged_lines(str(path)))
    ]


def _rewrite(
    paths: Sequence[PathLike],
    output: PathLike,
    top: int | None,
    strict: bool,
    progress: Progress | None,
    executor: "Executor | None" = None,
) -> Written:
    inputs = find_sources(paths)
    with (
        locked_destination(output) as to,
        contextlib.ExitStack() as held_locks,
        to.replacement() as replacement,
    ):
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
        # Even with no success to keep, a database is distilled into a database.
        if log.module_count() and not to.is_folder and not to.path.exists():
            to.is_folder = True
            held_locks.enter_context(files.locked(to.folder))
        if top is None:
            written = copier.write(replacement, to, log.distinct_rows(), range(log.module_count()))
        else:
            modules = range(0 if len(log) else log.module_count())
            written = copier.write(replacement, to, range(len(log)), modules, lambda note: False)
        rejected = []
        if loaded.bad_lines().total:
            for source in held:
                rejected += _set_damage_aside(replacement, loaded, source)
    return written_from(loaded, [to.path], written, copier.left_out, rejected)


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
    parts: dict[Path, list[int]] = {}
    for number, rows in enumerate(groups.values()):
        first = log.row(rows[0])
        words = re.findall(r"[A-Za-z0-9_]+", first.workload if by == "workload" else first.target)
        name = "-".join([f"{number:0{width}}", *words])[:64].rstrip("-")
        is_database = any(module_of[row] >= 0 for row in rows)
        parts[Path(output, name if is_database else f"{name}.json")] = rows
    outputs, written = list(parts), 0
    # The lock keeps two splits from both finding a name free.
    with locks.locked_name(Path(output, "split")), files.Replacement(outputs) as replacement:
        for path, rows in parts.items():
            if path.exists():
                raise TunebookError(f"{path} exists already. Split into an empty folder.")
            target = log.row(rows[0]).target if by == "target" else None
            belongs = functools.partial(_has_target, target)
            written += copier.write(replacement, Destination(path), rows, (), belongs)
    return written_from(loaded, outputs, written, copier.left_out)
