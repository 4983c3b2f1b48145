"""The option that shows the package's log."""

import logging

import click

from tunebook._cli.output import plain


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        source = record.name.removeprefix("tunebook.")
        line = f"{record.relativeCreated / 1000:7.2f} s  {source}: {record.getMessage()}"
        click.echo(plain(line), err=True)


def _show_log(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    logger = logging.getLogger("tunebook")
    if not is_given or any(isinstance(handler, _Stderr) for handler in logger.handlers):
        return
    handler, level = _Stderr(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    root = ctx.find_root()
    root.call_on_close(lambda: logger.removeHandler(handler))
    root.call_on_close(lambda: logger.setLevel(level))


verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_show_log,
    help="Log each step to stderr.",
)
