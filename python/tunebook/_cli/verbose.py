"""Shows the package's log: all of it with ``-v``, and else its progress on a terminal."""

import logging
import sys
import time

import click

from tunebook._cli.output import plain

_PROGRESS_EVERY_S = 2.0


class _Everything(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        source = record.name.removeprefix("tunebook.")
        line = f"{record.relativeCreated / 1000:7.2f} s  {source}: {record.getMessage()}"
        click.echo(plain(line), err=True)


class _Progress(logging.Handler):
    """Prints each step as it begins, but a step that counts its parts only now and then.

    A command that ends soon prints none.
    """

    def __init__(self) -> None:
        super().__init__()
        self._started = self._shown_at = time.monotonic()
        self._step: object = None

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        since = self._shown_at if record.msg == self._step else self._started
        is_due = now - since >= _PROGRESS_EVERY_S or record.levelno >= logging.WARNING
        if is_due and not _is_verbose():
            self._shown_at, self._step = now, record.msg
            line = f"{now - self._started:3.0f} s  {record.getMessage()}"
            click.echo(click.style(plain(line), dim=True), err=True)


def show_progress() -> None:
    """For a worker, which is no command: show its steps until it ends."""
    logger = logging.getLogger("tunebook.progress")
    logger.addHandler(_Progress())
    logger.setLevel(logging.INFO)


def _is_verbose() -> bool:
    return any(isinstance(each, _Everything) for each in logging.getLogger("tunebook").handlers)


def _attach(ctx: click.Context, name: str, handler: logging.Handler, level: int) -> None:
    """Show a logger until the command ends."""
    logger, root = logging.getLogger(name), ctx.find_root()
    former_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    root.call_on_close(lambda: logger.removeHandler(handler))
    root.call_on_close(lambda: logger.setLevel(former_level))


def _show_log(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given and not _is_verbose():
        _attach(ctx, "tunebook", _Everything(), logging.DEBUG)
    elif ctx.parent is None and sys.stderr.isatty():
        _attach(ctx, "tunebook.progress", _Progress(), logging.INFO)


verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_show_log,
    help="Log each step to stderr.",
)
