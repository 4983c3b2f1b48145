"""What every command prints: one JSON value, or text for a person."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def plain(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def warn(message: str) -> None:
    click.echo(f"Warning: {plain(message)}", err=True)


@contextlib.contextmanager
def live_warnings() -> Iterator[None]:
    """Print the library's warnings as they come."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        warnings.filterwarnings("always", module=r"tunebook\.")
        yield


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> None:
    """Print aligned columns; ``align`` has a ``<`` or ``>`` for each. No cell is ever cut."""
    cells = [list(header), *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{c:{a}{w}}" for c, a, w in zip(row, align, widths, strict=True))
        click.echo("  ".join(padded).rstrip())
