"""Loads the functions that options name as FILE.py:NAME."""

import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def functions(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> list[Callable[..., Any]]:
    """Run each file once. A name may stand for a function, or for a list of them."""
    files: dict[str, dict[str, Any]] = {}
    found: list[Any] = []
    for text in () if context.resilient_parsing else texts:
        path, _, name = text.rpartition(":")
        if not path or not name.isidentifier():
            raise click.BadParameter(f"{text!r} is not of the form FILE.py:NAME.")
        if not Path(path).is_file():
            raise click.BadParameter(f"there is no file {path}.")
        if path not in files:
            files[path] = _run(path)
        named = files[path].get(name)
        listed = list(named) if isinstance(named, list | tuple) else [named]
        if not listed or not all(map(callable, listed)):
            raise click.BadParameter(f"{path} has no function {name}.")
        found += listed
    return found


def _run(path: str) -> dict[str, Any]:
    sys.path.append(str(Path(path).resolve().parent))  # it may import its neighbours
    try:
        return runpy.run_path(path)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise click.ClickException(f"cannot run {path}:\n{''.join(lines).rstrip()}") from None
