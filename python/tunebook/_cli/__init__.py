"""The command line: it parses, calls the library and prints."""

import os
from typing import Any

import click

from tunebook import __version__
from tunebook._cli import libraries, logs, models, reports, reuse, tuning
from tunebook._cli.doctor import doctor
from tunebook._cli.output import plain, print_json
from tunebook._cli.serve import serve
from tunebook._cli.verbose import verbose_option
from tunebook._errors import TunebookError

_SECTIONS: dict[str, list[click.Command]] = {
    "Models": [
        models.tasks,
        tuning.tune,
        models.compile_command,
        models.check_command,
        *libraries.COMMANDS,
    ],
    "Logs": [*reports.COMMANDS, *logs.COMMANDS],
    "More": [*reuse.COMMANDS, tuning.train, tuning.plan, serve, doctor],
}


def _say_in_json(ctx: click.Context, message: str) -> None:
    if ctx.meta.get("wants_json"):
        print_json({"error": message})


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A mistake may be found before the command has read its own --json.
        ctx.meta["wants_json"] = "--json" in args
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Show an ordinary mistake as one message, not as a traceback."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except click.ClickException as error:
            _say_in_json(ctx, error.format_message())
            raise
        except (TunebookError, OSError) as error:
            message = str(error)
            if isinstance(error, OSError) and error.strerror and error.filename:
                message = f"{error.filename}: {error.strerror}"
            _say_in_json(ctx, message)
            raise click.ClickException("\n".join(map(plain, message.split("\n")))) from error

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:8}", c.get_short_help_str(66)) for c in commands])


@click.group(
    cls=_Commands,
    commands=[verbose_option(command) for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tunebook")
@verbose_option
def main() -> None:
    """Tune and compile models with Apache TVM, and work with its tuning logs.

    \b
    Example:
      tunebook tune model.onnx --db db --time 2m
      tunebook compile model.onnx --db db -o model.so
    """
    # The tuners' matrices are small, and BLAS threads would spin on cores that builds need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
