"""The command line: it parses, calls the library and prints."""

from typing import Any

import click

from tunebook import __version__
from tunebook._cli import logs, models, reuse, tuning
from tunebook._errors import TunebookError


class _Commands(click.Group):
    """Shows an ordinary mistake as one message, not as a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (TunebookError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[*models.COMMANDS, *tuning.COMMANDS, *reuse.COMMANDS, *logs.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tunebook")
def main() -> None:
    """Tune and compile models with Apache TVM, and work with its tuning logs."""
