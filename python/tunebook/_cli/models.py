"""The commands that list and compile a model. Each imports TVM only when it runs."""

import dataclasses
import itertools
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tunebook._cli import options, precision
from tunebook._cli.output import json_option, plain, print_json, print_table, warn
from tunebook._errors import TunebookError
from tunebook._units import duration, percent

if TYPE_CHECKING:
    from tunebook._check.verdict import Check


@click.command(epilog=options.MODEL_HELP)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=options.MODEL)
@click.option("--db", type=click.Path(), metavar="DIR", help="List them as tuned in this database.")
@options.model
@options.threads
@options.selection
@json_option
def tasks(
    models: tuple[str, ...],
    db: str | None,
    shapes: dict[str, list[Any]],
    dims: dict[str, Any],
    target: str | None,
    rewrite: bool,
    threads: int | None,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    as_json: bool,
) -> None:
    """List a model's kernels, the functions that it compiles to.

    \b
    Example:
      tunebook tasks model.onnx
    """
    from tunebook._compiler.kernels import select
    from tunebook._compiler.prepared import prepare_all
    from tunebook._dispatch.lookup import Dispatch
    from tunebook._tvm import targets

    resolved = targets.resolve(target, threads)
    answers = Dispatch(db, (), True).choices(resolved)
    prepared = prepare_all(models, resolved, shapes, rewrite, dims, answers)
    kernels = select(prepared.kernels, only, skip)
    if as_json:
        fields = ("name", "weight", "flops", "shapes")
        print_json({"kernels": [{name: getattr(k, name) for name in fields} for k in kernels]})
        return
    total = sum(kernel.weight * kernel.flops for kernel in kernels) or 1
    rows = (
        (
            kernel.name,
            kernel.weight,
            f"{kernel.flops / 1e6:.2f}",
            f"{kernel.weight * kernel.flops / total:.1%}",
            "x".join("?" if size is None else str(size) for size in (kernel.shapes or [[]])[-1]),
        )
        for kernel in kernels
    )
    print_table(("kernel", "calls", "MFLOP", "share", "result"), rows, "<>>><")


@click.command("compile", epilog=options.MODEL_HELP)
@click.argument("model", type=options.MODEL)
@click.option(
    "--db",
    type=click.Path(),
    metavar="DIR",
    help="The database that `tune` wrote.  [default: none]",
)
@options.sources
@click.option(
    "--compatible/--no-compatible",
    default=True,
    help="Let a kernel with no record borrow a schedule.  [default: yes]",
)
@click.option("-o", "--output", required=True, type=options.NEW_FILE, help="The library to write.")
@options.model
@options.threads
@options.max_error
@options.samples
@click.option(
    "--check/--no-check",
    default=True,
    help="Run the library once beside ONNX Runtime or PyTorch.  [default: yes]",
)
@json_option
def compile_command(
    model: str,
    db: str | None,
    sources: tuple[str, ...],
    compatible: bool,
    output: Path,
    shapes: dict[str, list[Any]],
    dims: dict[str, Any],
    target: str | None,
    rewrite: bool,
    threads: int | None,
    max_error: float | None,
    inputs: Path | None,
    check: bool,
    as_json: bool,
) -> None:
    """Compile a model into a library, and check it.

    Nothing is tuned here. With --db, each kernel gets the best schedule that `tune` found.

    \b
    Example:
      tunebook compile model.onnx -o model.so
      tunebook compile model.onnx --max-error 1% -o model.so
    """
    from tunebook._api.compile import Request, write_library
    from tunebook._compiler.frontend.models import files_of
    from tunebook._dispatch.lookup import Dispatch
    from tunebook._records.outputs import check_output
    from tunebook._tvm import targets

    # The model is only searched for its weights if there is a file to replace.
    given = inputs.glob("*.npz") if inputs and inputs.is_dir() else [inputs]
    check_output(output, itertools.chain(given, sources, files_of([model])))
    options.require_folder(output)
    resolved = targets.resolve(target, threads)
    request = Request(Dispatch(db, sources, compatible), resolved, shapes, dims, rewrite, max_error)
    compiled = write_library(model, request, output, inputs, check)
    assert compiled.check is not None
    if as_json:
        kernels = [dataclasses.asdict(kernel) for kernel in compiled.kernels]
        print_json(
            {
                "output": str(output),
                "kernels": kernels,
                "check": dataclasses.asdict(compiled.check),
                "precision": compiled.precision and dataclasses.asdict(compiled.precision),
                "warnings": compiled.warnings,
            }
        )
    else:
        if db or sources:  # with no records, every row would say the same
            rows = ((k.name, k.source, duration(k.cost_s), k.note) for k in compiled.kernels)
            print_table(("kernel", "source", "time", ""), rows, "<<><")
            click.echo()
        counts = Counter(kernel.source for kernel in compiled.kernels)
        parts = (f"{counts[source]} {source}" for source in ("exact", "borrowed", "default"))
        click.echo(plain(f"Wrote {output}. Its kernels' schedules: {', '.join(parts)}."))
        if compiled.precision:
            click.echo(precision.summary(compiled.precision))
        click.echo(_verdict(compiled.check))
        if compiled.would_gain:
            click.echo("It computes in float32. --max-error 1% is likely to make it much faster.")
    for message in compiled.warnings:
        warn(message)


def _verdict(check: "Check") -> str:
    if check.status == "skipped":
        return plain(f"The check was skipped: {check.reason.rstrip('.')}.")
    if check.status == "failed" and check.has_budget:
        return plain(
            f"It does not match {check.reference}: {check.reason}. If these inputs are typical, "
            "compile the model again with such samples in --inputs."
        )
    if check.status == "failed":
        return plain(
            f"It does not match {check.reference}: {check.reason}. Compile the model again: "
            "if that fails too, it names the first node that differs."
        )
    allowed = f"{check.tolerance:.2g}"
    if check.has_budget:
        error = f"the error is {percent(check.error or 0)}"
        allowed = percent(check.tolerance or 0)
    elif not check.is_count:
        error = f"the largest error is {check.error:.1e} of an output's largest value"
    else:
        error = f"the share of an output's values that differ is {check.error:.2g}"
    lines = [f"It matches {check.reference}: {error}, where {allowed} is allowed."]
    if check.widened_from is not None:
        lines.append(
            f"That limit was widened from {check.widened_from:g}, "
            f"as rounding alone moves {check.reference}'s own result."
        )
    if check.reason:
        lines.append(plain(f"{check.reason}."))
    return "\n".join(lines)


@click.command("check")
@click.argument("model", type=options.FILE)
@click.argument("library", type=options.FILE)
@options.samples
@options.dims
@options.threads
@json_option
def check_command(
    model: Path,
    library: Path,
    inputs: Path | None,
    dims: dict[str, Any],
    threads: int | None,
    as_json: bool,
) -> None:
    """Compare a library's results and speed with its model's.

    MODEL runs in ONNX Runtime, or in PyTorch if it is a .pt2 file. A mismatch exits with 1.

    \b
    Example:
      tunebook check model.onnx model.so
    """
    from tunebook._api.check import check_file

    check = check_file(model, library, inputs, dims, threads)
    if check.status == "skipped":
        raise TunebookError(f"cannot check {library}: {check.reason}")
    if as_json:
        print_json({"ok": check.status == "passed", **dataclasses.asdict(check)})
    else:
        click.echo(_verdict(check))
        if check.median_s and check.reference_s:
            sizes = ", ".join(f"{name}={size}" for name, size in check.timed_at.items())
            subject = plain(f"At {sizes}, a run" if sizes else "A run")
            click.echo(
                f"{subject} takes {duration(check.median_s)}, and {duration(check.reference_s)} in "
                f"{check.reference}: {check.reference_s / check.median_s:.2f} times the speed."
            )
    if check.status == "failed":
        click.get_current_context().exit(1)
