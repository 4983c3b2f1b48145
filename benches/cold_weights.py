"""Whether times taken alone, with warm or with cold weights, rank candidates as the model does.

    python benches/cold_weights.py ZOO [NAME ...] [--kernels 4] [--candidates 8] [--seeds 0]

It needs the databases of zoo_tuned.py. Of each heavy kernel it draws stored candidates that are
within half again of the best, and times them warm, cold, and twice inside the model. The second
time in the model shows how much agreement the noise allows.
"""

import math
import random
import sys
from dataclasses import replace
from statistics import fmean, median

from common import row
from zoo_tuned import database, inputs_of, keep, zoo_parser

from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._dispatch.history import History
from tunebook._measure.footprint import footprints
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Build, Failure, MakeReference, Race, RaceInModel, Timing
from tunebook._measure.measurer import open_measurer
from tunebook._records.notes import read_model_times
from tunebook._records.sources import find_sources
from tunebook._tuning.settings import Settings
from tunebook._tuning.task import Task
from tunebook.search._significance import paired_ratio, rank_correlation

SAMPLES, CLOSE = 15, 1.5
WAYS = ("warm", "cold", "model again")


def value(outcome):
    if isinstance(outcome.value, Failure):
        sys.exit(str(outcome.value))
    return outcome.value


def relative(samples):
    """Return each library's time over the mean of all in the same turn."""
    level = [fmean(turn) for turn in zip(*samples, strict=False)]
    return [paired_ratio(own, level) for own in samples]


def built(measurer, task, count, rng):
    ours = sorted((c for c in task.leaderboard.candidates if c.is_ours), key=lambda c: c.cost)
    close = [c for c in ours if c.cost <= CLOSE * ours[0].cost]
    drawn = rng.sample(close, count) if len(close) > count else ours[:count]
    jobs = [Build(task.subject, measurer.new_library(), trace=c.trace) for c in drawn]
    reference = measurer.make_reference(MakeReference(task.subject), math.inf)
    for future in [reference, *(measurer.build(job, math.inf) for job in jobs)]:
        value(future.result())
    return tuple(job.library for job in jobs)


def compare(options, name, measurer):
    db, history = database(name), History(database(name))
    shapes = {key: list(a.shape) for key, a in inputs_of(options.zoo, name).items() if a.ndim}
    choices = GraphChoices(measurer.target, db)
    model = options.zoo / f"{name}.onnx"
    prepared = prepare_all([model], measurer.target, shapes, True, None, choices)
    sizes, kernels = footprints(prepared), {kernel.name: kernel for kernel in prepared.kernels}
    (times,) = read_model_times(find_sources([db]))
    heavy = [k.name for k in times.kernels if k.name in sizes and sizes[k.name].cold_arguments]
    tasks = [Task(kernels[k], prepared, history, Settings(db), measurer, sizes[k]) for k in heavy]
    tasks = [task for task in tasks if len(task.leaderboard.candidates) >= 4][: options.kernels]
    path = measurer.save_model(prepared, 0)
    for seed in options.seeds if tasks else ():
        rng = random.Random(seed)
        libraries = {t.name: built(measurer, t, options.candidates, rng) for t in tasks}
        job = RaceInModel(path, libraries, SAMPLES, math.inf)
        inside, again = (value(measurer.race_in_model(job, times.tuned_s)).samples for _ in "12")
        for task in tasks:
            subjects = replace(task.subject, cold_arguments=()), task.subject
            races = (Race(s, libraries[task.name], measurer.timing, False) for s in subjects)
            found = [value(measurer.race(race, math.inf).result()) for race in races]
            truth, others = relative(inside[task.name]), [*found, again[task.name]]
            level = median(map(median, inside[task.name]))
            yield (
                task.name,
                {
                    "correlation": [rank_correlation(relative(own), truth) for own in others],
                    "time": [median(map(median, own)) / level for own in others],
                },
            )


def main():
    parser = zoo_parser(__doc__, ["minilm"])
    parser.add_argument("--kernels", type=int, default=4)
    parser.add_argument("--candidates", type=int, default=8)
    options, rows = parser.parse_args(), []
    row("Kernel", *(f"Correlation, {w}" for w in WAYS), *(f"Time, {w}" for w in WAYS))
    for name in options.names:
        with Forkserver() as server:
            for kernel, found in compare(
                options, name, open_measurer(server, Timing(repeat=SAMPLES))
            ):
                keep("cold_weights", model=name, kernel=kernel, **found)
                rows.append([*found["correlation"], *found["time"]])
                row(f"{name}: {kernel[:40]}", *(f"{figure:.2f}" for figure in rows[-1]))
    row("Mean", *(f"{fmean(column):.2f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
