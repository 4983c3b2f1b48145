"""Works out how searches of the same kernels compare: a band for each tuner or database."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from tunebook._report.curves import Curve

#: A page has this many comparisons for a target, each with this many bands.
_MOST_COMPARISONS, MOST_BANDS = 8, 12
_STEPS = 160

#: Each x, and from there on the lowest, the median and the highest of the runs' best times.
Band = list[tuple[float, float, float, float]]


@dataclass(frozen=True)
class Run:
    """The trials that one tuner has made in one log."""

    log: str
    #: What it is called beside other tuners. A log of another tool has no tuner, and no seed.
    tuner: str | None
    space: str | None
    seed: int | None
    #: Each kernel's key and name.
    kernels: tuple[tuple[str, str], ...]
    trials: int
    by_trial: Curve
    by_time: Curve


@dataclass(frozen=True)
class Contender:
    name: str
    runs: int
    #: The median run's.
    trials: float
    by_trial: Band
    by_time: Band


@dataclass(frozen=True)
class Comparison:
    kernels: tuple[tuple[str, str], ...]
    #: The fastest first.
    contenders: list[Contender]


def compare(runs: Sequence[Run]) -> list[Comparison]:
    """Compare the runs that have searched the same kernels, wherever there are several."""
    by_kernels = defaultdict(list)
    for run in runs:
        if run.by_trial:
            by_kernels[run.kernels].append(run)
    rivals = [(kernels, own) for kernels, own in by_kernels.items() if len(own) > 1]
    rivals.sort(key=lambda entry: -len(entry[1]))
    return [Comparison(kernels, _contenders(own)) for kernels, own in rivals[:_MOST_COMPARISONS]]


def _contenders(runs: list[Run]) -> list[Contender]:
    """Runs that differ only in their seeds make one band. Any other run is named by its log."""
    has_spaces = len({run.space for run in runs if run.tuner}) > 1
    by_method, named = defaultdict(list), {}
    for run in runs:
        space = f", {run.space or 'own sketches'}" if has_spaces else ""
        by_method[run.tuner and run.tuner + space].append(run)
    for method, own in by_method.items():
        if method and len({run.seed for run in own}) == len(own):
            named[method] = own
        else:
            named |= {f"{run.log} ({method})" if method else run.log: [run] for run in own}
    contenders = (
        Contender(
            name,
            len(own),
            median(run.trials for run in own),
            _band([run.by_trial for run in own]),
            _band([run.by_time for run in own]),
        )
        for name, own in named.items()
    )
    return sorted(contenders, key=lambda contender: contender.by_trial[-1][2])


def _band(curves: list[Curve]) -> Band:
    """A band starts once every run has a time. A run that has ended keeps its best."""
    if not all(curves):
        return []
    first, end = max(curve[0][0] for curve in curves), max(curve[-1][0] for curve in curves)
    changes = sorted({x for curve in curves for x, _ in curve if x >= first})
    kept = {int(x * _STEPS / (end or 1)): x for x in changes}
    band = []
    for x in sorted({first, *kept.values()}):
        bests = [min(best for at, best in curve if at <= x) for curve in curves]
        band.append((x, min(bests), median(bests), max(bests)))
    return band
