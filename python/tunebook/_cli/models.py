"""The commands that list, compile and run a model. Each imports TVM only when it runs."""

import dataclasses
from collections import Counter
from pathlib import Path

import click

from tunebook._cli import options
from tunebook._cli.output import json_option, print_json, print_table, warn
from tunebook._units import duration

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def _require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise click.ClickException(f"cannot write {path}: there is no folder {path.parent}")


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
@click.option("-o", "--output", required=True, type=_NEW_FILE, help="The library to write.")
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
    _require_folder(output)
    resolved = targets.resolve(target, threads)
    link.options_for(resolved, output)  # fails before the work, if there is no linker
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


@click.command()
@click.argument("library", type=_FILE)
@click.option("--inputs", type=_FILE, help="An .npz file, by input name.  [default: random]")
@click.option("--outputs", type=_NEW_FILE, help="An .npz file to write, by output name.")
@click.option(
    "--repeat", type=options.POSITIVE, metavar="N", help="Timed runs.  [default: for a second]"
)
@options.threads
@options.rpc
@click.option(
    "--run-timeout",
    "run_timeout_s",
    type=options.Seconds(),
    default="60s",
    help="For one run on a remote device.  [default: 60s]",
)
@json_option
def run(
    library: Path,
    inputs: Path | None,
    outputs: Path | None,
    repeat: int | None,
    threads: int | None,
    rpc: str | None,
    key: str | None,
    run_timeout_s: float,
    as_json: bool,
) -> None:
    """Run and time a compiled model.

    \b
    Example:
      tunebook run net.so --inputs in.npz --outputs out.npz
    """
    import statistics  # slow to import, and every command loads this module

    from tunebook._measure.tracker import Tracker
    from tunebook._records.outputs import check_output

    if outputs is not None:
        check_output(outputs, [library, inputs])
    if tracker := Tracker.chosen(rpc, key):
        tracker.require_listening()
    from tunebook._measure import running

    if outputs is not None:
        _require_folder(outputs)
    done = running.run(library, inputs, repeat, threads, tracker, run_timeout_s)
    if outputs is not None:
        running.write_arrays(outputs, done.outputs)
    times = sorted(done.samples_s)
    low, median, high = (
        times[len(times) // 10],
        statistics.median(times),
        times[len(times) * 9 // 10],
    )
    if as_json:
        shapes = {name: list(array.shape) for name, array in done.outputs.items()}
        spread = {"min_s": times[0], "p10_s": low, "p90_s": high, "runs": len(times)}
        print_json({"median_s": median, **spread, "threads": done.threads, "outputs": shapes})
    else:
        click.echo(
            f"Median {duration(median)}; 80% of {len(times)} runs took {duration(low)} to "
            f"{duration(high)}, with {done.threads} threads."
        )
