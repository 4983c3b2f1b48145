"""The commands that bring logs to today's TVM and to this machine."""

import dataclasses
from typing import Any

import click

from tunebook._cli import options
from tunebook._cli.output import json_option, live_warnings, plain, print_json, print_table, warn
from tunebook._units import duration


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


@click.command()
@options.paths
@options.output("The database to write, or go on with.")
@click.option("--top", type=options.POSITIVE, metavar="K", help="The K best of each workload only.")
@options.models("Translate Ansor and AutoTVM records for this model's kernels.")
@options.model
@options.threads
@options.timing
@options.rpc
@options.cluster("builds")
@options.strict
@json_option
def replay(paths: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Measure the records of logs again, into another database.

    \b
    Example:
      tunebook replay db -o db-here --top 8
    """
    from tunebook._api import replay as replaying
    from tunebook._cli.progress import counting

    timing = options.take(chosen, options.TIMING)
    try:
        with counting() as progress, live_warnings():
            result = replaying.replay(*paths, progress=progress, **timing, **chosen)
    except KeyboardInterrupt:
        raise click.ClickException("interrupted; run this again to go on.") from None
    for message in result.warnings:
        warn(message)
    if as_json:
        print_json(dataclasses.asdict(result))
        return
    rows = (
        (
            *(k.records, k.failed, duration(k.old_best_s), duration(k.new_best_s)),
            *(_figure(k.correlation), "changed" if k.winner_changed else "same", k.name),
        )
        for k in result.kernels
    )
    header = ("records", "failed", "old best", "new best", "correlation", "winner", "kernel")
    print_table(header, rows, ">>>>><<")
    click.echo()
    for cause, count in result.skipped.items():
        click.echo(plain(f"Skipped {count} {cause}."))
    if any(kernel.translated for kernel in result.kernels):
        click.echo("Ansor and AutoTVM records were translated: only their tile sizes carry over.")
    changed = sum(kernel.winner_changed for kernel in result.kernels)
    click.echo(
        f"Measured {result.measured} records. {changed} of {len(result.kernels)} winners changed; "
        f"the mean rank correlation of old and new times is {_figure(result.correlation)}."
    )


@click.command()
@options.paths
@options.output("The database to write, or add to.")
@options.strict
@json_option
def migrate(paths: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Convert MetaSchedule databases of TVM 0.9 to 0.26 for today's TVM.

    \b
    Example:
      tunebook migrate old-db -o new-db
    """
    from tunebook._api import migrate as migrating
    from tunebook._cli.progress import counting

    with counting() as progress:
        result = migrating.migrate(*paths, progress=progress, **chosen)
    for message in result.warnings:
        warn(message)
    if as_json:
        print_json(dataclasses.asdict(result))
        return
    rows: list[tuple[object, ...]] = []
    for workload in result.workloads:
        rows.append((workload.tvm_version, workload.records, workload.carried, workload.workload))
        rows += [("", "", "", f"  lost {n}: {reason}") for reason, n in workload.reasons.items()]
    print_table(("TVM", "records", "carried", "workload"), rows, "<>><")
    rebuilt = sum(workload.rebuilt for workload in result.workloads)
    click.echo(
        f"\n{plain(result.output)} has {result.carried} of the {result.records} records, and "
        f"{rebuilt} of the {len(result.workloads)} workloads."
    )


COMMANDS: list[click.Command] = [replay, migrate]
