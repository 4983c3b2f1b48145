"""Options that several commands share."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from tunebook._errors import TunebookError
from tunebook._precision.budget import read_budget

Command = TypeVar("Command", bound=Callable[..., Any])

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
_EXTENT = r"\d+(\.\.\d+)?"
POSITIVE = click.IntRange(1)
PATH_HELP = (
    "PATH is an AutoTVM, Ansor or MetaSchedule log, a database folder, a folder tree of them, "
    "or - for standard input. It may be compressed with gzip, xz or zstd."
)
MODEL_HELP = (
    "MODEL is an ONNX or .pt2 file, a saved or TVMScript module, or a kernel such as "
    "matmul:128x768x768. A dimension that varies takes any size, unless --dim narrows it."
)
#: A file, or else a name. As a path, the shell completes it.
MODEL = click.Path()
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise click.ClickException(
            f"cannot write {path}: there is no folder {path.parent}. "
            "Make it, or choose another path."
        )


class Seconds(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "time"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([smh]?)", str(value).strip())
        if not match or not float(match[1]):
            self.fail(f"{value!r} is not a time such as 90, 90s or 5m", param, ctx)
        return float(match[1]) * _UNITS[match[2]]


class Percent(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "percent"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%?", str(value).strip())):
            self.fail(f"{value!r} is not a percentage such as 5 or 2.5%", param, ctx)
        return float(match[1]) / 100


def _named(given: tuple[str, ...], pattern: str, wanted: str) -> dict[str, list[Any]]:
    """Read NAME=SIZES pairs. A size is a number, or a range that becomes a pair."""
    named = {}
    for text in given:
        name, _equals, sizes = text.rpartition("=")
        if not name or not re.fullmatch(pattern, sizes, re.ASCII):
            raise click.BadParameter(f"{text!r} is not a name and {wanted}")
        if name in named:
            raise click.BadParameter(f"{name!r} is given twice")
        parts = (tuple(map(int, part.split(".."))) for part in re.split("[x,]", sizes))
        named[name] = [ends if len(ends) > 1 else ends[0] for ends in parts]
    return named


def _shapes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, list[Any]]:
    return _named(given, f"{_EXTENT}([x,]{_EXTENT})*", "a shape, like input=1x3x224x224")


def _dims(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    named = _named(given, _EXTENT, "a size or a range, like batch=1 or length=1..512")
    return {name: extent for name, (extent,) in named.items()}


def settings(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """Read NAME=VALUE pairs. A value is JSON, a list with commas, or else plain text."""

    def value(text: str) -> Any:
        try:
            return json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            return list(map(value, text.split(","))) if "," in text else text

    for text in given:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not NAME=VALUE")
    pairs = (text.partition("=") for text in given)
    return {name.replace("-", "_"): value(text) for name, _equals, text in pairs}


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

dims = click.option(
    "--dim",
    "dims",
    multiple=True,
    callback=_dims,
    metavar="NAME=SIZE",
    help="The size of a named dimension in every input, or LOW..HIGH for a range.",
)

sizes = click.option(
    "--sizes",
    multiple=True,
    callback=lambda _, __, given: _named(given, r"\d+(,\d+)*", "sizes, like length=16,128"),
    metavar="NAME=A,B",
    help="The sizes of a range that matter most.  [default: two inside it]",
)

inputs = click.option(
    "--inputs", type=FILE, help="An .npz file, by input name.  [default: made up]"
)

samples = click.option(
    "--inputs",
    type=click.Path(exists=True, path_type=Path),
    help="Real inputs by name: an .npz file, or a folder with one for each call.",
)


def _budget(_: click.Context, __: click.Parameter, given: str | None) -> float | None:
    try:
        return None if given is None else read_budget(given)
    except TunebookError as error:
        raise click.BadParameter(str(error)) from None


max_error = click.option(
    "--max-error",
    callback=_budget,
    metavar="SHARE",
    help="Compute in fewer bits, up to this error in each output, such as 1%.  [default: float32]",
)

model = _together(
    dims,
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_shapes,
        metavar="NAME=1x128",
        help="The whole shape of one input. A size may be a range, as in 1x1..512.",
    ),
    click.option(
        "--target",
        help="x86-64 for all with AVX2, or such as 'llvm -mcpu=skylake'.  [default: this machine]",
    ),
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

sources = click.option(
    "--from",
    "sources",
    multiple=True,
    type=click.Path(),
    metavar="PATH",
    help="Logs or databases of any format and release to take schedules from.",
)

timing = _together(
    click.option("--number", type=POSITIVE, metavar="N", help="Fewest runs in a sample."),
    click.option("--repeat", type=POSITIVE, metavar="N", help="Most samples of a candidate."),
    click.option(
        "--min-repeat-ms", type=click.FloatRange(0), metavar="MS", help="Shortest sample."
    ),
    click.option("--build-timeout", "build_timeout_s", type=Seconds(), help="For one build."),
    click.option("--run-timeout", "run_timeout_s", type=Seconds(), help="For one sample."),
)
TIMING = ("number", "repeat", "min_repeat_ms", "build_timeout_s", "run_timeout_s")

rpc = _together(
    click.option("--rpc", metavar="HOST:PORT", help="Time on the devices of this RPC tracker."),
    click.option("--key", metavar="KEY", help="The devices' key.  [default: TVM_TRACKER_KEY]"),
)


def cluster(work: str) -> Callable[[Command], Command]:
    """Add --cluster, and hand the command an ``executor`` for it, which may be None."""

    def add(command: Any) -> Any:
        @functools.wraps(command)
        def connected(*arguments: Any, cluster: str | None, **chosen: Any) -> Any:
            if cluster is None:
                return command(*arguments, executor=None, **chosen)
            from tunebook._spreading import dask_cluster

            with dask_cluster(cluster) as executor:
                return command(*arguments, executor=executor, **chosen)

        meaning = f"Spread {work} over the workers of this Dask scheduler."
        return click.option("--cluster", metavar="ADDRESS", help=meaning)(connected)

    return add


scheduler = _together(
    click.option(
        "--scheduler",
        "rule",
        type=click.Choice(["default", "published", "round-robin"]),
        help="The rule that picks each round's kernels.",
    ),
    click.option(
        "--fraction",
        type=click.FloatRange(0, 1, min_open=True),
        metavar="F",
        help="The share of the kernels in a round.  [default: 0.25]",
    ),
    click.option(
        "--window", type=click.IntRange(2), metavar="N", help="Rounds to count gains over."
    ),
    click.option("--widest-window", type=click.IntRange(2), metavar="N", help="And at most."),
    click.option("--budget", type=click.IntRange(0), metavar="N", help="Trials for each model."),
    click.option("--round-trials", type=POSITIVE, metavar="N", help="Trials for a picked kernel."),
    click.option(
        "--reserve", type=click.IntRange(0), metavar="N", help="Trials held back for each."
    ),
    click.option("--patience", type=POSITIVE, metavar="N", help="Rounds with no gain to retire."),
    click.option("--longest-wait", type=POSITIVE, metavar="N", help="Rounds before a sure turn."),
)


def take(chosen: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove options from ``chosen``, and return those of them that the user gave."""
    taken = {name: chosen.pop(name) for name in names}
    return {name: value for name, value in taken.items() if value is not None}


paths = click.argument("paths", nargs=-1, required=True, type=click.Path(), metavar="PATH...")
strict = click.option("--strict", is_flag=True, help="Fail at a damaged line, do not skip it.")


def output(meaning: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", required=True, type=click.Path(), help=meaning)


def models(meaning: str) -> Callable[[Command], Command]:
    return click.option(
        "--model", "models", multiple=True, type=MODEL, metavar="MODEL", help=meaning
    )
