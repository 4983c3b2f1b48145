"""The commands that show what logs say. Each imports its part of the library when it runs."""

import dataclasses
from collections import Counter
from typing import Any

import click

from tunebook._cli import options
from tunebook._cli.log_output import progress_bar
from tunebook._cli.output import json_option, plain, print_json, print_table, warn
from tunebook._units import counted, duration


@click.command(epilog=options.PATH_HELP)
@options.paths
@options.output("The page to write.")
@options.models("Give another tool's records this model's names and weights.")
@options.model
@options.strict
@json_option
def report(paths: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Write a web page on what tuning gained, from any log.

    \b
    Example:
      tunebook report db -o report.html
    """
    from tunebook._api.report import report as write_report

    with progress_bar() as progress:
        result = write_report(*paths, progress=progress, **chosen)
    for message in result.warnings:
        warn(message)
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        what = f"{counted(result.records, 'record')} of {counted(result.workloads, 'workload')}"
        click.echo(f"Wrote {plain(result.output)}, about {what}.")


@click.command(epilog=options.PATH_HELP)
@click.argument("before", type=click.Path())
@click.argument("after", type=click.Path())
@click.option(
    "--threshold",
    type=options.Percent(),
    default="5%",
    help="The largest change that counts as none.  [default: 5%]",
)
@click.option("--check", is_flag=True, help="Exit 1 if a kernel is slower, or now only fails.")
@click.option("--all", "show_all", is_flag=True, help="List unchanged and unpaired kernels too.")
@options.strict
@json_option
def diff(check: bool, show_all: bool, as_json: bool, **chosen: Any) -> None:
    """Show which kernels got faster or slower between two logs.

    \b
    Example:
      tunebook diff other-db db --check --threshold 10%
    """
    from tunebook._report import comparing

    result = comparing.diff(**chosen)
    for message in result.warnings:
        warn(message)
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        shown = [
            k for k in result.kernels if show_all or k.verdict not in ("same", "added", "removed")
        ]
        width = 5 if len({kernel.target for kernel in result.kernels}) == 1 else 6
        rows = (
            (
                *(k.verdict, duration(k.before_s), duration(k.after_s)),
                *(f"{k.ratio - 1:+.1%}" if k.ratio else "-", k.name, k.target),
            )[:width]
            for k in shown
        )
        if shown:
            header = ("", "before", "after", "time", "kernel", "target")
            print_table(header[:width], rows, "<>>><<"[:width])
            click.echo()
        counts = Counter(kernel.verdict for kernel in result.kernels)
        parts = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
        mean = (
            f" Times changed by {result.ratio - 1:+.1%} (geometric mean)." if result.ratio else ""
        )
        click.echo(f"{parts or 'No records'}.{mean}")
    if check and result.regressions:
        raise click.ClickException(
            f"{counted(result.regressions, 'kernel')} regressed. "
            "If that is only noise, raise --threshold."
        )
    if check and result.ratio is None:
        raise click.ClickException(
            "no kernel has a time in both logs, so nothing was checked. "
            "--all lists the kernels of each."
        )
