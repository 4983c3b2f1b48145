"""The commands that read and rewrite logs. Each imports its part of the library when it runs."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import click

from tunebook import _core
from tunebook._cli import log_output, options
from tunebook._cli.log_output import print_written, reading, warn_of_damage
from tunebook._cli.output import json_option, plain, print_json, print_table, warn
from tunebook._errors import TunebookError
from tunebook._units import counted, duration, knobs_text

_Command = TypeVar("_Command", bound=Callable[..., None])
Paths = tuple[str, ...]

_on_cluster = options.cluster("the files")


def _reads_logs(command: _Command) -> _Command:
    return options.paths(options.strict(json_option(command)))


def _top(meaning: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--top", type=click.IntRange(1, 2**31), default=1, metavar="K", help=meaning
    )


def _check_key(context: click.Context, option: click.Parameter, key: str | None) -> str | None:
    if key and key.lstrip().startswith("[") and _core.decode_workload_key(key)[1] is None:
        raise click.BadParameter("""a key is a JSON list, such as '["matmul", 64, "float32"]'.""")
    return key


def _check_target(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    try:
        _core.Target(text or "")
    except TunebookError as error:
        raise click.BadParameter(str(error)) from None
    return text


@click.command(epilog=options.PATH_HELP)
@click.option("--all", "show_all", is_flag=True, help="List every workload, not the 20 largest.")
@_on_cluster
@_reads_logs
def stats(paths: Paths, show_all: bool, executor: Any, strict: bool, as_json: bool) -> None:
    """Count the records of logs by format, target and workload.

    \b
    Example:
      tunebook stats db logs/
    """
    from tunebook._records import counting

    with reading() as progress:
        result = counting.stats(*paths, strict=strict, progress=progress, executor=executor)
    warn_of_damage(result.bad_lines, result.skipped, result.ignored)
    if as_json:
        print_json(log_output.as_json(result))
    else:
        log_output.print_stats(result, show_all)


@click.command(epilog=options.PATH_HELP)
@click.option("--workload", metavar="KEY", callback=_check_key, help="A key, or only its name.")
@click.option("--target", metavar="T", callback=_check_target, help="A target, in any spelling.")
@click.option("--compatible", is_flag=True, help="Also take workloads whose sizes divide KEY's.")
@click.option("--any-kind", is_flag=True, help="Fall back on another kind of target than T's.")
@click.option("--format", type=click.Choice(_core.FORMATS), help="Only records of this format.")
@_top("Show the K best records, not only the first.")
@_on_cluster
@_reads_logs
def best(
    paths: Paths,
    workload: str | None,
    target: str | None,
    compatible: bool,
    any_kind: bool,
    format: str | None,
    top: int,
    executor: Any,
    strict: bool,
    as_json: bool,
) -> None:
    """Show the best record for a workload, or for each.

    \b
    Example:
      tunebook best logs/ --workload matmul --target llvm
    """
    from tunebook._records.excerpts import load_on
    from tunebook._records.records import Records
    from tunebook._records.sources import find_sources

    with reading() as progress:
        loaded = load_on(executor, find_sources(paths), top=top, strict=strict, progress=progress)
    warn_of_damage(*loaded.bad_lines(), loaded.ignored)
    hits = Records(loaded).top(
        top, workload, target, compatible=compatible, any_kind=any_kind, format=format
    )
    if borrowed := sum(hit.same_device is False for hit in hits):
        warn(f"{counted(borrowed, 'record')} came from another device than {target}.")
    if as_json:
        hidden = ("text", "failure")
        print_json([{k: v for k, v in vars(hit).items() if k not in hidden} for hit in hits])
    elif hits:
        width = 6 if any(hit.knobs for hit in hits) else 5
        rows = [
            (
                *(duration(h.cost_s), f"{h.factor:g}", f"{h.file}:{h.line}", h.workload, h.target),
                knobs_text(h.knobs or {}),
            )[:width]
            for h in hits
        ]
        header = ["cost", "factor", "record", "workload", "target", "knobs"]
        print_table(header[:width], rows, ">><<<<"[:width])
    else:
        click.echo("No successful record matches. `tunebook stats` lists what the logs hold.")


@click.command(epilog=options.PATH_HELP)
@options.output("A log, or a folder for MetaSchedule. Its own records compete too.")
@_top("Keep the K best records of each workload and target.")
@_on_cluster
@_reads_logs
def distill(
    paths: Paths, output: str, top: int, executor: Any, strict: bool, as_json: bool
) -> None:
    """Keep only the best record of each workload and target.

    \b
    Example:
      tunebook distill logs/ -o best.json
    """
    from tunebook._records import rewriting

    with reading() as progress:
        result = rewriting.distill(
            *paths, output=output, top=top, strict=strict, progress=progress, executor=executor
        )
    print_written(result, as_json)


@click.command(epilog=options.PATH_HELP)
@options.output("A log, or a folder for MetaSchedule. It keeps its own records.")
@_reads_logs
def merge(paths: Paths, output: str, strict: bool, as_json: bool) -> None:
    """Join logs, dropping repeated records.

    \b
    Example:
      tunebook merge db other-db -o all-db
    """
    from tunebook._records import rewriting

    with reading() as progress:
        result = rewriting.merge(*paths, output=output, strict=strict, progress=progress)
    print_written(result, as_json)


@click.command(epilog=options.PATH_HELP)
@options.output("The folder for the new logs.")
@click.option(
    "--by",
    type=click.Choice(["workload", "target"]),
    default="workload",
    show_default=True,
    help="What the records of one new log share.",
)
@_reads_logs
def split(
    paths: Paths, output: str, by: Literal["workload", "target"], strict: bool, as_json: bool
) -> None:
    """Write a log for each workload or each target.

    \b
    Example:
      tunebook split logs/ -o by-target --by target
    """
    from tunebook._records import rewriting

    with reading() as progress:
        result = rewriting.split(*paths, output=output, by=by, strict=strict, progress=progress)
    print_written(result, as_json)


@click.command(epilog=options.PATH_HELP)
@click.option("-o", "--output", default="-", type=click.Path(), help="Standard output if left out.")
@click.option(
    "--to",
    type=click.Choice(["csv", "jsonl"]),
    help="JSON Lines if the output is named so, and otherwise CSV.",
)
@_reads_logs
def export(
    paths: Paths, output: str, to: Literal["csv", "jsonl"] | None, strict: bool, as_json: bool
) -> None:
    """Write a table with a row for each record.

    \b
    Example:
      tunebook export db -o records.csv
    """
    from tunebook._records import exporting
    from tunebook._records.sources import find_sources

    if as_json and output == "-":  # standard output has room for one value only: the table
        sources = find_sources(paths)
        write = functools.partial(exporting.write_table, sources, "jsonl", strict=strict)
        loaded = log_output.print_json_rows(write)
        warn_of_damage(*loaded.bad_lines(), loaded.ignored)
        return
    with reading(with_bar=output != "-") as progress:
        result = exporting.export(*paths, output=output, to=to, strict=strict, progress=progress)
    print_written(result, as_json)


@click.command(epilog=options.PATH_HELP)
@options.paths
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@json_option
def repair(paths: Paths, dry_run: bool, as_json: bool) -> None:
    """Mend damaged logs in place, so that TVM opens them.

    Each line that is removed goes to a file beside the log, with .rejected added to its name.

    \b
    Example:
      tunebook repair db --dry-run
    """
    from tunebook._records import repairing

    results = repairing.repair(*paths, dry_run=dry_run)
    if as_json:
        print_json(log_output.as_json(results))
        return
    for result in results:
        for bad in result.removed:
            click.echo(plain(f"{bad.file}:{bad.line}: {bad.reason}"))
        summary = "nothing to repair"
        if result.changed:
            summary = (
                f"{'would keep' if dry_run else 'kept'} {counted(result.records, 'record')} "
                f"({result.recovered} recovered) "
                f"and set aside {counted(len(result.removed), 'line')}"
            )
        click.echo(f"{plain(result.file)}: {summary}.")


COMMANDS: list[click.Command] = [stats, best, distill, merge, split, export, repair]
