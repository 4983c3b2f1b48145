"""The commands that list and compile a model. Each imports TVM only when it runs."""

import dataclasses
from collections import Counter
from pathlib import Path

import click

from tunebook._cli import options
from tunebook._cli.output import json_option, print_json, print_table, warn
from tunebook._units import duration


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=options.MODEL)
@options.model
@options.selection
@json_option
def tasks(
    models: tuple[str, ...],
    shapes: dict[str, list[int]],
    target: str | None,
    rewrite: bool,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    as_json: bool,
) -> None:
    """List a model's kernels.

    MODEL is an ONNX file, a saved or TVMScript module, or a kernel such as matmul:128x768x768.

    \b
    Example:
      tunebook tasks resnet18.onnx --shape input=1x3x224x224
    """
    from tunebook._compiler.kernels import select
    from tunebook._compiler.prepared import prepare_all
    from tunebook._tvm import targets

    prepared = prepare_all(models, targets.resolve(target), shapes, rewrite)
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


@click.command("compile")
@click.argument("model", type=options.MODEL)
@click.option(
    "--db",
    type=click.Path(),
    metavar="DIR",
    help="The database.  [default: none, so default schedules]",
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
@json_option
def compile_command(
    model: str,
    db: str | None,
    sources: tuple[str, ...],
    compatible: bool,
    output: Path,
    shapes: dict[str, list[int]],
    target: str | None,
    rewrite: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Compile a model with the best records, measuring nothing.

    \b
    Example:
      tunebook compile resnet18.onnx --shape input=1x3x224x224 --db db -o net.so
    """
    from tunebook._api.compile import compile_model
    from tunebook._compiler import link
    from tunebook._dispatch.lookup import Dispatch
    from tunebook._records.outputs import check_output
    from tunebook._tvm import targets

    check_output(output, [model, *sources])
    options.require_folder(output)
    resolved = targets.resolve(target, threads)
    link.require_linker(resolved, output)
    dispatch = Dispatch(db, sources, compatible)
    compiled = compile_model(model, dispatch, resolved, shapes, rewrite)
    link.export(compiled.executable, resolved, output)
    if as_json:
        kernels = [dataclasses.asdict(kernel) for kernel in compiled.kernels]
        print_json({"output": str(output), "kernels": kernels, "warnings": compiled.warnings})
    else:
        rows = ((k.name, k.source, duration(k.cost_s), k.note) for k in compiled.kernels)
        print_table(("kernel", "source", "time", ""), rows, "<<><")
        counts = Counter(kernel.source for kernel in compiled.kernels)
        parts = (f"{counts[source]} {source}" for source in ("exact", "borrowed", "default"))
        click.echo(f"\nWrote {output}. Its kernels' schedules: {', '.join(parts)}.")
    for message in compiled.warnings:
        warn(message)
