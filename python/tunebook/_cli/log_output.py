"""What the log commands tell a person: progress, damaged lines and counts."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from tunebook._cli.output import live_warnings, plain, print_json, print_table, warn
from tunebook._units import counted, duration

if TYPE_CHECKING:
    from tunebook._records.counting import Stats
    from tunebook._records.loading import Progress
    from tunebook._records.rewriting import Written
    from tunebook._rows import BadLine

T = TypeVar("T")

_QUIET_S = 1.0
_SHOWN_LINES = 10
_SHOWN_WORKLOADS = 20


@contextlib.contextmanager
def reading(with_bar: bool = True) -> Iterator[Progress | None]:
    """Print the library's warnings as they come, and show a bar on a terminal."""
    with live_warnings(), progress_bar() if with_bar else contextlib.nullcontext() as progress:
        yield progress


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Show a bar on a terminal, once a read has turned out to be long."""
    if not sys.stderr.isatty():
        yield None
        return
    started, bar = time.monotonic(), None

    def show(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - started > _QUIET_S:
            from rich import console, progress

            columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
            terminal = console.Console(stderr=True)
            bar = progress.Progress(
                *columns, console=terminal, transient=True, redirect_stdout=False
            )
            stack.enter_context(bar).add_task("Reading", total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with contextlib.ExitStack() as stack:
        yield show


def as_json(value: Any) -> Any:
    """Turn results into dicts and lists."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, list) else value


def warn_of_damage(
    count: int, skipped: Sequence[BadLine], ignored: Sequence[str], rejected: Sequence[str] = ()
) -> None:
    for bad in skipped[:_SHOWN_LINES]:
        warn(f"{bad.file}:{bad.line}: {bad.reason}")
    if count:
        remedy = "`tunebook repair` mends a log."
        if rejected:
            remedy = f"What the output had of them is now in {' and '.join(rejected)}."
        warn(f"Skipped {counted(count, 'damaged line')}. {remedy}")
    if ignored:
        more = ", ..." if len(ignored) > 3 else ""
        names = ", ".join(ignored[:3]) + more
        files = counted(len(ignored), "file")
        warn(f"Passed over {files} in which no tuning record was found: {names}")


def print_json_rows(write: Callable[[Callable[[list[str]], None]], T]) -> T:
    """Print as one list the JSON values that ``write`` hands to its argument, or none if it fails.

    They wait in a temporary file, since standard output must never hold half of a value.
    """
    import shutil
    import tempfile

    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        separator = "\n  "

        def put(values: list[str]) -> None:
            nonlocal separator
            waiting.write(separator + ",\n  ".join(values))
            separator = ",\n  "

        waiting.write("[")
        result = write(put)
        waiting.write("\n]\n")
        waiting.seek(0)
        shutil.copyfileobj(waiting, sys.stdout)
    sys.stdout.flush()
    return result


def print_written(result: Written, json: bool) -> None:
    warn_of_damage(result.bad_lines, result.skipped, result.ignored, result.rejected)
    if result.left_out:
        warn(
            f"Left out {counted(result.left_out, 'MetaSchedule record')} with no workload file. "
            "Such records cannot share an output with those of another file."
        )
    if json:
        print_json(as_json(result))
    elif result.outputs != ["-"]:
        outputs = result.outputs
        where = plain(outputs[0]) if len(outputs) == 1 else counted(len(outputs), "log")
        click.echo(f"Wrote {result.written:,} of {counted(result.records, 'record')} to {where}.")


def print_stats(stats: Stats, show_all: bool) -> None:
    click.echo(
        f"{counted(stats.records, 'record')} ({stats.failed:,} failed) of "
        f"{counted(stats.workloads, 'workload')}, {counted(stats.bad_lines, 'damaged line')}"
    )
    if not stats.records:
        return
    for title, shares in (("format", stats.by_format), ("target", stats.by_target)):
        click.echo()
        rows = [(s.records, s.failed, s.workloads, name or "-") for name, s in shares.items()]
        print_table(["records", "failed", "workloads", title], rows, ">>><")
    for title, reasons in (("failed", stats.failures), ("unrecorded", stats.unrecorded)):
        if reasons:
            click.echo()
            print_table([title, "reason"], [(n, reason) for reason, n in reasons.items()], "><")

    entries = sorted(stats.by_workload, key=lambda entry: -entry.records)
    shown = entries if show_all else entries[:_SHOWN_WORKLOADS]
    width = 4 if len(stats.by_target) == 1 else 5
    header = ["records", "failed", "best", "workload", "target"][:width]
    cells = [(e.records, e.failed, duration(e.best_s), e.workload, e.target)[:width] for e in shown]
    click.echo()
    print_table(header, cells, ">>><<"[:width])
    if len(shown) < len(entries):
        click.echo(f"... and {len(entries) - len(shown):,} more, which --all shows.")
