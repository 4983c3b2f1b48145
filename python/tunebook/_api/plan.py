"""The scheduler's next round, from what databases hold. Only models need TVM."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from tunebook import _core
from tunebook._records.rounds import Tally, read_rounds
from tunebook._records.sources import PathLike, damage
from tunebook.search import Scheduler, TaskHistory

_ROUND_TRIALS = 64


@dataclass(frozen=True)
class PlannedTask:
    """A task that the scheduler picked, and why."""

    name: str
    #: Its workload key.
    workload: str
    score: float
    #: gain, new, waited or turn; and the window that a gain was found in.
    reason: str
    window: int | None
    weight: float
    trials: int
    rounds: int
    best_s: float | None


@dataclass(frozen=True)
class Plan:
    """The tasks of the next round, the most promising first."""

    tasks: tuple[PlannedTask, ...]
    #: The tasks that were chosen among.
    considered: int
    warnings: tuple[str, ...]


def plan(
    *paths: PathLike,
    models: Sequence[Any] = (),
    scheduler: Scheduler | str = "default",
    target: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    rewrite: bool = True,
) -> Plan:
    """Return the tasks that should get the next round of trials.

    A path is a database, a round's folder with a database for each task, or a folder of rounds.
    Given ``models``, the tasks are their kernels; otherwise all that were logged, each of weight 1.
    """
    scheduler = Scheduler(scheduler) if isinstance(scheduler, str) else scheduler
    wanted = None if target is None else str(target)
    tallies, bad_lines = read_rounds(paths, wanted, scheduler.round_trials or _ROUND_TRIALS)
    places = sorted({place for tally in tallies.values() for place in tally.rounds})
    if models:
        weighted = _kernels(models, paths, tallies, target, shapes, rewrite, dims)
    else:
        weighted = [[(tally, 1) for tally in _named_apart(list(tallies.values()))]]

    by_name = {tally.name: tally for model in weighted for tally, _ in model}
    usual_s = fmean([s for tally in by_name.values() for s in tally.seconds] or [1.0])

    def history(tally: Tally, weight: int) -> TaskHistory:
        last = places.index(max(tally.rounds)) if tally.rounds else -1
        times = [tally.rounds[place] for place in sorted(tally.rounds)]
        trial_s = fmean(tally.seconds or [usual_s])
        return TaskHistory(tally.name, times, weight, tally.trials, trial_s, len(places) - 1 - last)

    histories = [[history(*entry) for entry in model] for model in weighted]
    first = {task.name: task for model in reversed(histories) for task in model}
    planned = (
        PlannedTask(
            **vars(pick),
            workload=by_name[pick.name].key,
            weight=first[pick.name].weight,
            trials=first[pick.name].trials,
            rounds=len(first[pick.name].history),
            best_s=min(filter(None, first[pick.name].history), default=None),
        )
        for pick in scheduler.plan(*histories)
    )
    return Plan(tuple(planned), len(by_name), tuple(damage(len(bad_lines), bad_lines)))


def _named_apart(tallies: list[Tally]) -> list[Tally]:
    seen: Counter[str] = Counter()
    for tally in tallies:
        seen[tally.name] += 1
        tally.name += f"@{seen[tally.name]}" if seen[tally.name] > 1 else ""
    return tallies


def _kernels(
    models: Sequence[Any],
    paths: Sequence[PathLike],
    tallies: dict[str, Tally],
    target: Any,
    shapes: Any,
    rewrite: bool,
    dims: Any,
) -> list[list[tuple[Tally, int]]]:
    from tunebook._compiler.prepared import prepare_all
    from tunebook._dispatch.graph_choices import GraphChoices
    from tunebook._tvm import targets
    from tunebook._tvm.workloads import workload_line

    resolved = targets.resolve(target)
    prepared = prepare_all(
        models, resolved, shapes, rewrite, dims, GraphChoices(resolved, sources=paths)
    )
    weighted: list[list[tuple[Tally, int]]] = [[] for _ in models]
    for kernel in (kernel for kernel in prepared.kernels if kernel.is_tunable):
        module = _core.describe_workload(workload_line(kernel.mod).encode())
        same_key = (tally for tally in tallies.values() if tally.key == module.key)
        tally = tallies.get(module.identity) or next(same_key, Tally("", module.key))
        tally = replace(tally, name=kernel.name)
        for number, calls in kernel.calls.items():
            weighted[number].append((tally, calls))
    return weighted
