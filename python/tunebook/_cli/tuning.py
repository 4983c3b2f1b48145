"""The commands that tune, and that serve the tuners. Each imports its part only when it runs."""

import dataclasses
import time
from typing import TYPE_CHECKING, Any

import click

from tunebook._cli import options
from tunebook._cli.functions import functions
from tunebook._cli.output import json_option, live_warnings, plain, print_json, print_table, warn
from tunebook._units import counted, duration

if TYPE_CHECKING:
    from tunebook.search import Scheduler

TUNERS = ("auto", "droplet", "ga-dqn", "round", "xgb", "ga", "random", "grid")


def _scheduler(chosen: dict[str, Any]) -> "Scheduler":
    from tunebook.search import Scheduler

    try:
        return Scheduler(**options.take(chosen, (f.name for f in dataclasses.fields(Scheduler))))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=options.MODEL)
@click.option(
    "--db",
    required=True,
    type=click.Path(),
    metavar="DIR",
    help="The database to start or go on with.",
)
@options.sources
@click.option("--time", "time_s", type=options.Seconds(), help="For this command.  [default: 2m]")
@click.option("--trials", type=options.POSITIVE, metavar="N", help="In all, earlier runs included.")
@click.option(
    "--early-stopping",
    type=options.POSITIVE,
    metavar="N",
    help="Trials with no gain to end a kernel.",
)
@click.option(
    "--space",
    multiple=True,
    callback=functions,
    metavar="FILE.py:NAME",
    help="Search this template of your own, and nothing else. The file is run.",
)
@click.option("--tuner", default="auto", type=click.Choice(TUNERS), help="[default: auto]")
@click.option(
    "--option",
    "tuner_options",
    multiple=True,
    callback=options.settings,
    metavar="NAME=VALUE",
    help="A setting of the tuner, such as restarts=false.",
)
@click.option(
    "--rank-model", type=click.Path(exists=True, dir_okay=False), help="For the tuner round."
)
@options.model
@options.max_error
@options.samples
@options.sizes
@options.selection
@options.threads
@click.option("--seed", default=0, help="Seeds the search.")
@click.option(
    "--pvalue",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.05,
    metavar="P",
    help="How significant a gain must be.  [default: 0.05]",
)
@options.timing
@options.rpc
@options.cluster("builds")
@options.scheduler
@json_option
def tune(models: tuple[str, ...], rank_model: str | None, as_json: bool, **chosen: Any) -> None:
    """Search for faster kernels, which `compile --db` then uses.

    \b
    Example:
      tunebook tune model.onnx --db db --time 2m
    """
    started = time.monotonic() - time.process_time()  # starting Python counts too
    if (chosen["tuner"] == "round") != (rank_model is not None):
        raise click.UsageError("--tuner round and --rank-model go together; see `tunebook train`")
    from tunebook._api.tune import tune_models
    from tunebook._cli.progress import Progress, print_summary
    from tunebook._measure.jobs import Timing
    from tunebook._measure.tracker import Tracker
    from tunebook._tuning.settings import Settings
    from tunebook.search import RankModel

    timing, scheduler = Timing(**options.take(chosen, options.TIMING)), _scheduler(chosen)
    model = None if rank_model is None else RankModel.load(rank_model)
    chosen["tracker"] = Tracker.chosen(chosen.pop("rpc"), chosen.pop("key"))
    precision = chosen.pop("max_error"), chosen.pop("inputs")
    settings = Settings(timing=timing, scheduler=scheduler, rank_model=model, **chosen)
    progress, is_interrupted = Progress(settings.limit_s, settings.trials), False
    try:
        with progress, live_warnings():
            result = tune_models(list(models), settings, started, progress, *precision)
    except KeyboardInterrupt:
        if progress.latest is None:
            raise
        result, is_interrupted = progress.latest, True
    for message in result.warnings:
        warn(message)
    if as_json:
        print_json({"trials": result.trials, "failed": result.failed, **dataclasses.asdict(result)})
    else:
        print_summary(result, has_space=bool(settings.space))
    if is_interrupted:
        raise click.ClickException(
            f"interrupted. The trials are kept in {settings.db}; run this again to go on."
        )


@click.command()
@options.paths
@options.output("The rank model to write.")
@click.option("--seed", default=0, help="Seeds the training.")
@options.strict
@json_option
def train(paths: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Fit a rank model to logs, for the tuner round.

    \b
    Example:
      tunebook train db other-db -o rank.json
    """
    from tunebook._api import train as training

    result = training.train(*paths, **chosen)
    for cause, count in result.skipped.items():
        warn(f"left out {count}: {cause}")
    if as_json:
        print_json(dataclasses.asdict(result))
        return
    print_table(("covers", "records"), result.families.items(), "<>")
    click.echo(f"\nWrote {plain(result.output)} from {counted(result.workloads, 'workload')}.")
    if (quality := result.quality) is None:
        click.echo(
            "Its quality is unknown: that takes two workloads, each with two or more records "
            "and a success."
        )
        return
    click.echo(f"On {quality.workloads} workloads, each held out of training:")
    figures = {
        "rank correlation": quality.correlation,
        "speed of the first, over the best": quality.top_1,
        "speed of the best of the first 8": quality.top_8,
        "successes and failures foreseen": quality.validity_accuracy,
    }
    for name, figure in figures.items():
        if figure is not None:
            click.echo(f"  {name:34}{figure:.2f}")


@click.command()
@options.paths
@options.models("Plan for this model's kernels, with their weights.")
@options.model
@options.scheduler
@json_option
def plan(paths: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Print the tasks that should get the next round of trials.

    PATH is a database, a round's folder with a database for each task, or a folder of rounds.

    \b
    Example:
      tunebook plan db --model model.onnx
    """
    from tunebook._api import plan as planning

    scheduler = _scheduler(chosen)
    result = planning.plan(*paths, scheduler=scheduler, **chosen)
    for message in result.warnings:
        warn(message)
    if as_json:
        print_json(dataclasses.asdict(result))
    elif result.tasks:
        rows = (
            (
                f"{t.score:.4g}",
                t.reason,
                t.window or "-",
                t.weight,
                t.rounds,
                duration(t.best_s),
                t.name,
            )
            for t in result.tasks
        )
        header = ("score", "reason", "window", "weight", "rounds", "best", "task")
        print_table(header, rows, "><>>>><")
    else:
        click.echo(f"None of the {result.considered} tasks: they are retired, or out of budget.")
