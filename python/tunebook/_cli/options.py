"""Options that the model commands share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


class Seconds(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "time"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([smh]?)", str(value).strip())
        if not match or not float(match[1]):
            self.fail(f"{value!r} is not a time such as 90, 90s or 5m", param, ctx)
        return float(match[1]) * _UNITS[match[2]]


def _shapes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for text in given:
        name, _equals, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", sizes, re.ASCII):
            raise click.BadParameter(f"{text!r} is not a name and a shape, like input=1x3x224x224")
        if name in shapes:
            raise click.BadParameter(f"{name!r} is given twice")
        shapes[name] = [int(size) for size in re.split("[x,]", sizes)]
    return shapes


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


threads = click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="N",
    help="Threads for kernels.  [default: all cores]",
)

model = _together(
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_shapes,
        metavar="NAME=1x128",
        help="The shape of a symbolic input; give one for each.",
    ),
    click.option("--target", help="Such as 'llvm -mcpu=skylake'.  [default: this machine]"),
    click.option(
        "--rewrite/--no-rewrite",
        default=True,
        help="Fold, pack and lay out the graph, or keep stock TVM's kernels.",
    ),
)

selection = _together(
    click.option(
        "--only", multiple=True, metavar="GLOB", help="Take only kernels named like this."
    ),
    click.option(
        "--skip", multiple=True, metavar="GLOB", help="Leave out kernels named like this."
    ),
)
