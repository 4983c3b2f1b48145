"""The commands that run, describe and profile a compiled library. None imports TVM's compiler."""

import dataclasses
from pathlib import Path

import click

from tunebook._cli import options, precision
from tunebook._cli.output import json_option, plain, print_json, print_table
from tunebook._units import counted, duration, some

_LONGEST_NAME = 40

_library = click.argument("library", type=options.FILE)
_repeat = click.option(
    "--repeat", type=options.POSITIVE, metavar="N", help="Timed runs.  [default: for a second]"
)


@click.command()
@_library
@options.inputs
@click.option("--outputs", type=options.NEW_FILE, help="An .npz file to write, by output name.")
@_repeat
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
    """Run and time a library.

    \b
    Example:
      tunebook run model.so --inputs in.npz --outputs out.npz
    """
    import statistics  # slow to import, and every command loads this module

    from tunebook._measure.tracker import Tracker
    from tunebook._records.outputs import check_output

    if outputs is not None:
        check_output(outputs, [library, inputs])
    if tracker := Tracker.chosen(rpc, key):
        tracker.require_listening()
    from tunebook._api.run import run as run_library
    from tunebook._runtime.inputs import save_outputs

    if outputs is not None:
        options.require_folder(outputs)
    done = run_library(library, inputs, repeat, threads, tracker, run_timeout_s)
    if outputs is not None:
        save_outputs(outputs, done.outputs)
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
            f"{duration(high)}, with {counted(done.threads, 'thread')}."
        )


@click.command()
@_library
@json_option
def info(library: Path, as_json: bool) -> None:
    """Say what a library takes, gives and was built from.

    \b
    Example:
      tunebook info model.so
    """
    from tunebook._runtime.library import open_ours
    from tunebook._runtime.signature import device_name, shape_text
    from tunebook._runtime.sizes import is_open, range_text

    _, signature = open_ours(library, in_place=True)
    if as_json:
        fields = dataclasses.asdict(signature)
        del fields["index_limit"]
        fields["bounds"] |= {n: (e[0], None) for n, e in signature.bounds.items() if is_open(e)}
        fields["targets"] = signature.targets or [device_name(signature.target)]
        print_json(fields)
        return
    sides = {"input": signature.inputs, "output": signature.outputs}
    rows = (
        (side, tensor.name, tensor.dtype or "?", shape_text(tensor.shape))
        for side, tensors in sides.items()
        for tensor in tensors
    )
    print_table(("", "name", "type", "shape"), rows, "<<<<")
    target, sources = signature.target, [kernel.source for kernel in signature.kernels]
    details = [f"-{key}={target[key]}" for key in ("mtriple", "mcpu", "arch") if key in target]
    details += [f"-mattr={','.join(target['mattr'])}"] if target.get("mattr") else []
    facts = {
        "Sizes": ", ".join(f"{name}={range_text(ends)}" for name, ends in signature.bounds.items()),
        "Targets": ", ".join(signature.targets),
        "Target here" if signature.targets else "Target": " ".join([target["kind"], *details]),
        "Schedules": ", ".join(f"{sources.count(name)} {name}" for name in sorted(set(sources))),
        "Model's SHA-256": signature.model_sha256,
        "Built by": signature.tvm and f"tunebook {signature.tunebook} with TVM {signature.tvm}",
    }
    if narrow := signature.precision:
        facts |= {"Arithmetic": precision.formats(narrow), "Error": precision.error(narrow)}
    if any(kernel.format not in (None, "float32") for kernel in signature.kernels):
        click.echo()
        kernels = ((_as_glob(k.name), k.format or "", some(k.nodes, 1)) for k in signature.kernels)
        print_table(("kernel", "format", "nodes"), kernels, "<<<")
    click.echo()
    for title, fact in facts.items():
        if fact:
            click.echo(f"{title}: {plain(fact)}")


@click.command()
@_library
@options.inputs
@_repeat
@options.threads
@json_option
def profile(
    library: Path, inputs: Path | None, repeat: int | None, threads: int | None, as_json: bool
) -> None:
    """Say where the time of a library's run goes.

    \b
    Example:
      tunebook profile model.so
    """
    from tunebook._api.profile import profile as profile_library

    done = profile_library(library, inputs, repeat, threads)
    if as_json:
        print_json(dataclasses.asdict(done))
        return
    rows = (
        (
            _as_glob(kernel.name),
            kernel.calls,
            duration(kernel.time_s),
            f"{kernel.share:.1%}",
            *("" if own is None else duration(own) for own in (kernel.limit_s, kernel.lost_s)),
            "" if kernel.gflop_per_s is None else f"{kernel.gflop_per_s:.1f}",
            kernel.format or "",
            kernel.source or "",
            some(kernel.nodes, 1),
        )
        for kernel in done.kernels
    )
    header = "kernel", "calls", "time", "share", "limit", "lost", "GFLOP/s", "format", "schedule"
    print_table((*header, "nodes"), rows, "<>>>>>><<<")
    click.echo(
        f"\nA run takes {duration(done.total_s)}, with {duration(done.overhead_s)} of that between "
        f"kernels. Medians of {counted(done.runs, 'run')}, with {counted(done.threads, 'thread')}."
    )


def _as_glob(name: str) -> str:
    """Put a star for the middle of a long name, so that it still serves for ``tune --only``."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}*{name[1 - half :]}"


COMMANDS = [run, info, profile]
