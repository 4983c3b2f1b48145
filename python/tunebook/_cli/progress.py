"""Shows a tuning run: live on a terminal, in plain lines elsewhere, and as a closing summary."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Self

import click
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunebook._cli import precision
from tunebook._cli.output import plain, print_table
from tunebook._records.notes import ModelTimes
from tunebook._tuning.results import NOT_REACHED, KernelResult, TuneResult
from tunebook._units import duration, knobs_text

_HEADER, _ALIGN = ("kernel", "calls", "trials", "best", "GFLOP/s", "share"), "<>>>>>"
_LINE_EVERY_S, _FRAME_EVERY_S = 5.0, 0.2


def _time(kernel: KernelResult) -> float:
    return kernel.weight * (kernel.best_s or 0)


def _rows(result: TuneResult) -> list[tuple[str, ...]]:
    total = sum(map(_time, result.kernels))
    return [
        (
            plain(kernel.name),
            str(kernel.weight),
            str(kernel.trials),
            duration(kernel.best_s),
            f"{kernel.flops / kernel.best_s / 1e9:.1f}" if kernel.best_s and kernel.flops else "-",
            f"{_time(kernel) / total:.1%}" if kernel.best_s else "-",
        )
        for kernel in sorted(result.kernels, key=_time, reverse=True)
    ]


def _status(result: TuneResult) -> str:
    timed = [kernel for kernel in result.kernels if kernel.best_s]
    total = f", {duration(sum(map(_time, timed)))} in all" if timed else ""
    return (
        f"{result.wall_s:.0f} s: {result.trials} trials, {result.failed} failed; {len(timed)} of "
        f"{len(result.kernels)} kernels timed{total}"
    )


class Progress:
    """Writes to standard error, and only when called, so never in the middle of a timing."""

    def __init__(self, limit_s: float, trials: int | None) -> None:
        self._limit_s, self._trials = limit_s, trials
        self._console = Console(stderr=True)
        self._live = None
        if sys.stderr.isatty():
            self._live = Live(
                Text("Preparing the model..."),
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
        self._due_s = 0.0
        self.latest: TuneResult | None = None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, result: TuneResult) -> None:
        self.latest = result
        if result.wall_s < self._due_s:
            return
        self._due_s = result.wall_s + (_FRAME_EVERY_S if self._live else _LINE_EVERY_S)
        if self._live:
            self._live.update(self._frame(result), refresh=True)
        else:
            click.echo(_status(result), err=True)

    def _frame(self, result: TuneResult) -> Group:
        table, rows = Table(box=None, pad_edge=False), _rows(result)
        widest = max(10, self._console.width - 46)
        table.add_column(_HEADER[0], no_wrap=True, max_width=widest)
        for title in _HEADER[1:]:
            table.add_column(title, justify="right", no_wrap=True)
        for row in rows[: max(1, self._console.height - 5)]:
            table.add_row(*map(Text, row))
        done = max(
            result.wall_s / self._limit_s, result.trials / self._trials if self._trials else 0
        )
        return Group(table, Text(_status(result)), ProgressBar(1.0, min(done, 1.0)))


@contextlib.contextmanager
def counting() -> Iterator[Callable[[int, int], None]]:
    """Show how many records are done: in place on a terminal, in a line now and then elsewhere."""
    is_live, due = sys.stderr.isatty(), time.monotonic() + _LINE_EVERY_S

    def show(done: int, total: int) -> None:
        nonlocal due
        if is_live:
            click.echo(f"\r{done} of {total} records", nl=False, err=True)
        elif time.monotonic() >= due:
            due = time.monotonic() + _LINE_EVERY_S
            click.echo(f"{done} of {total} records", err=True)

    try:
        yield show
    finally:
        if is_live:
            click.echo("\r\x1b[K", nl=False, err=True)


def _gain(model: ModelTimes, *, is_alone: bool) -> str:
    takes = f"{'The model' if is_alone else model.name} takes {duration(model.tuned_s)}"
    if model.speedup == 1:
        return f"{takes}. No schedule clearly beat its default, so the defaults stay."
    return (
        f"{takes}, against {duration(model.default_s)} by default: {model.speedup:.2f} times as "
        f"fast, over {model.runs} runs of each in turns."
    )


def print_summary(result: TuneResult, *, has_space: bool = False) -> None:
    print_table(_HEADER, _rows(result), _ALIGN)
    click.echo()
    for kernel in result.kernels:
        if kernel.note and kernel.note != NOT_REACHED:
            click.echo(plain(f"{kernel.name}: {kernel.note}"))
        if has_space and kernel.knobs:
            click.echo(plain(f"{kernel.name}: {knobs_text(kernel.knobs)}"))
        if kernel.rank is not None:
            click.echo(
                plain(f"{kernel.name}: the best was at rank {kernel.rank} of the model's order")
            )
        for group, seconds in kernel.groups.items():
            click.echo(
                plain(f"{kernel.name}: the best of the group {group} takes {duration(seconds)}")
            )
    for reason, count in result.failures:
        click.echo(plain(f"{count} x {reason}"))
    where = f" on each of {result.devices} remote devices" if result.devices else ""
    click.echo(
        f"{result.trials} trials ({result.new_trials} new, {result.failed} failed) "
        f"in {result.wall_s:.1f} s, with {result.threads} threads{where}."
    )
    if result.stopped_early:
        click.echo(plain(f"Stopped early, as {result.stopped_early}."))
    if result.precision:
        click.echo(precision.summary(result.precision))
    for model in result.models:
        click.echo(plain(_gain(model, is_alone=len(result.models) == 1)))
    compared = [kernel for kernel in result.kernels if kernel.best_s and kernel.default_s]
    if compared and not result.models:
        before = sum(kernel.weight * (kernel.default_s or 0) for kernel in compared)
        after = sum(map(_time, compared))
        click.echo(f"The kernels take {duration(after)}, against {duration(before)} by default.")
    if has_space:
        click.echo("The default here is the point that your space starts from.")
