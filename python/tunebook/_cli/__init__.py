"""The command line: it parses, calls the library and prints."""

import errno
import inspect
import os
from typing import Any

import click

from tunebook import __version__
from tunebook._cli import libraries, logs, models, reports, reuse, tuning
from tunebook._cli.cache import cache
from tunebook._cli.doctor import doctor
from tunebook._cli.generate import generate
from tunebook._cli.guesses import advice_for
from tunebook._cli.output import plain, print_json
from tunebook._cli.serve import serve
from tunebook._cli.verbose import verbose_option
from tunebook._errors import RecordError, TunebookError

_SECTIONS: dict[str, list[click.Command]] = {
    "Make a model fast": [
        models.compile_command,
        models.check_command,
        tuning.tune,
        reports.report,
        generate,
    ],
    "Look at a library or a model": [*libraries.COMMANDS, models.tasks],
    "Read and rewrite tuning logs": [*logs.COMMANDS, reports.diff],
    "Reuse earlier tuning": [*reuse.COMMANDS, tuning.train, tuning.plan],
    "Set up a machine": [doctor, cache, serve],
}

_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.EISDIR: "Name a file.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EROFS: "Choose another path.",
    errno.ENOSPC: "Free some space, or set TMPDIR to another disk, and run this again.",
}


def example_of(command: click.Command) -> str:
    """Return the command line with which a command's help ends."""
    return inspect.cleandoc(command.help or "").splitlines()[-1].strip()


def _say_in_json(ctx: click.Context, message: str) -> None:
    if ctx.meta.get("wants_json"):
        print_json({"error": message})


def _explained(error: Exception) -> str:
    """Add the next step to the errors that cannot know it themselves."""
    if isinstance(error, RecordError):
        return f"{error}\n`tunebook repair` sets damaged lines aside."
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror}. {_REMEDIES.get(error.errno or 0, '')}".rstrip()


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A mistake may be found before the command has read its own --json.
        ctx.meta["wants_json"] = "--json" in args
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            ctx.fail(advice_for(args[0], list(self.commands)))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Show an ordinary mistake as one message, not as a traceback."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except click.MissingParameter as error:
            example = example_of(self.commands[str(ctx.invoked_subcommand)])
            message = f"{error.format_message()} For example:\n  {example}"
            _say_in_json(ctx, message)
            raise click.UsageError(message, error.ctx) from error
        except click.ClickException as error:
            _say_in_json(ctx, error.format_message())
            raise
        except (TunebookError, OSError) as error:
            message = _explained(error)
            _say_in_json(ctx, message)
            raise click.ClickException("\n".join(map(plain, message.split("\n")))) from error

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                for command in commands:
                    formatter.write(f"  {command.name:9}{command.get_short_help_str(69)}\n")
                    formatter.write(f"{'':13}{click.style(example_of(command), dim=True)}\n")


@click.group(
    cls=_Commands,
    commands=[verbose_option(command) for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="`tunebook COMMAND --help` lists a command's options.",
)
@click.version_option(__version__, prog_name="tunebook")
@verbose_option
def main() -> None:
    """Compile an ONNX or PyTorch model into a fast library, check it, and tune it.

    Start with `compile`, which needs no tuning.
    """
    # The tuners' matrices are small, and BLAS threads would spin on cores that builds need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
