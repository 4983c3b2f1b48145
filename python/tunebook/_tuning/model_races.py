"""Times kernels inside their models, and the models as a whole.

That is done three times: a *profile* before the search, which weighs the kernels; the race of the
finalists; and a *comparison* of the winners with the defaults, on fresh samples.
"""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from tunebook._compiler.frontend.model import Model
from tunebook._compiler.pipeline import has_main
from tunebook._compiler.prepared import Prepared
from tunebook._measure.jobs import (
    InModel,
    JobError,
    Outcome,
    PrepareModel,
    RaceInModel,
    value_of,
)
from tunebook._measure.measurer import Measurer
from tunebook._measure.saved_model import with_names_of
from tunebook._records.files import CHOICES_FILE
from tunebook._records.notes import KernelInModel, ModelTimes
from tunebook._runtime.limits import Rates
from tunebook._tuning.leaderboard import FINALISTS, Candidate
from tunebook._tuning.task import Task
from tunebook.search._significance import clearly_beats, paired_ratio

# The samples in a profile, and the share of the time limit that the finals should take.
_PROFILE_SAMPLES, _SHARE = 3, 0.05
_FEWEST_SAMPLES, _USUAL_SAMPLES, _MOST_SAMPLES = 6, 15, 100
# Runs of the model per sample: one for each finalist, and about five for the comparisons.
_RUNS_A_SAMPLE = FINALISTS + 5
# A comparison needs at least this many pairs of runs.
_FEWEST_PAIRS = 3

_NOT_COMPARED = "the model was not compared with its default"

Entrants = Mapping[Task, Sequence[Candidate]]


@dataclass(frozen=True)
class Comparison:
    """A model with its kernels' best schedules, beside the model with their defaults."""

    times: ModelTimes
    #: Each timed kernel's best candidate, and its time divided by the default's.
    bests: dict[Task, tuple[Candidate | None, float]]
    #: The part of the speedup that is due to schedules, and not to choices about the graph.
    gain: float
    #: Whether the schedules make the whole model slower, beyond what noise would explain.
    is_loss: bool

    @property
    def is_current(self) -> bool:
        return all(task.leaderboard.best is best for task, (best, _) in self.bests.items())

    def by_default(self) -> ModelTimes:
        """Return the times of the model whose kernels all have their defaults."""
        times = self.times
        kernels = tuple(
            replace(k, tuned_s=k.default_s, limit_s=k.limit_s and min(k.limit_s, k.default_s))
            for k in times.kernels
        )
        tuned_s, speedup = times.tuned_s * self.gain, times.speedup / self.gain
        return replace(times, tuned_s=tuned_s, speedup=speedup, kernels=kernels)


class ModelRaces:
    """Races in the models that can run here. A model that fails is dropped, with a warning.

    ``by_rule`` has the same models with the default graph choices, if any choice differs.
    """

    def __init__(
        self,
        prepared: Prepared,
        tasks: list[Task],
        measurer: Measurer,
        limit_s: float,
        by_rule: Prepared | None = None,
    ) -> None:
        self._prepared, self._tasks, self._measurer = prepared, tasks, measurer
        self._by_rule = by_rule
        self._untuned_graphs: dict[int, tuple[PrepareModel, Future[Outcome | None]]] = {}
        self._limit_s, self._deadline = limit_s, math.inf
        self.warnings: list[str] = []
        models = enumerate(prepared.models) if measurer.times_on_host else ()
        #: The indices, among the prepared models, of the models that are raced.
        self.numbers = [n for n, model in models if has_main(model.mod) and self.tasks_of(n)]
        #: The tasks of these models, including any model that is dropped later.
        self.tasks = {task for number in self.numbers for task in self.tasks_of(number)}
        self._built: dict[int, tuple[str, Future[Outcome | None]]] = {}
        self._turn_s: dict[int, float] = {}

    def tasks_of(self, number: int) -> list[Task]:
        return [task for task in self._tasks if number in task.kernel.functions]

    def begin(self, deadline: float) -> None:
        """Start building the models in the background. The run ends at ``deadline``."""
        self._deadline = deadline
        # Tuned kernels are left out of the model's build, so they add little to its time.
        building_s = 1.0 + 0.2 * len(self._prepared.kernels) - 0.18 * len(self._tasks)
        for number in list(self.numbers):
            if time.monotonic() + building_s > deadline:
                self._leave(number, "too little time was left")
                continue
            path = self._measurer.save_model(self._prepared, number)
            job = PrepareModel(path, frozenset(task.name for task in self.tasks_of(number)))
            self._built[number] = path, self._measurer.prepare_model(job, deadline)

    def begin_untuned_graphs(self) -> None:
        """Start building the baseline: the graphs that a user would get with no database."""
        by_rule, self._by_rule = self._by_rule, None
        if by_rule is None:
            return
        for number in self.numbers:
            # Kernels that both graphs have are not built again: their default libraries are reused.
            shared = [task.kernel for task in self.tasks_of(number) if task.leaderboard.best]
            path = self._measurer.save_model(with_names_of(by_rule, shared), number)
            job = PrepareModel(path, frozenset(kernel.name for kernel in shared))
            self._untuned_graphs[number] = job, self._measurer.prepare_model(job, self._deadline)

    @property
    def samples(self) -> int:
        """The samples that each finalist gets."""
        if self._limit_s == math.inf:
            return _USUAL_SAMPLES
        affordable = _SHARE * self._limit_s / (_RUNS_A_SAMPLE * self._runs_s() or 1)
        return max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, int(affordable)))

    def expected_s(self) -> float:
        """Estimate how long the race and the comparisons will take."""
        runs = _RUNS_A_SAMPLE + 2 * bool(self._untuned_graphs)
        return 0.3 * len(self.numbers) + runs * (1 + self.samples) * self._runs_s()

    def _runs_s(self) -> float:
        return sum(map(self._run_s, self.numbers))

    def _run_s(self, number: int) -> float:
        """Estimate one run of a model, including the overhead of timing each call."""
        bests = ((t.kernel.calls[number], t.leaderboard.best) for t in self.tasks_of(number))
        return self._turn_s.get(number) or sum(n * (b.cost + 1e-4) for n, b in bests if b)

    def profile(self, deadline: float) -> None:
        """Time each kernel's best schedule inside the model, and set its slowdown and limit."""
        for number in list(self.numbers):
            left_s = None if deadline == math.inf else deadline - time.monotonic()
            if wait([self._built[number][1]], left_s).not_done:
                return
            bests = {t: [t.leaderboard.best] for t in self.tasks_of(number) if t.leaderboard.best}
            if found := self._race(number, bests, _PROFILE_SAMPLES, deadline, finds_limits=True):
                self._turn_s[number] = found.turn_s
                for task, (best,) in bests.items():
                    if samples := found.samples[task.name][0]:
                        task.leaderboard.slowdown = median(samples) / best.cost

    def race(
        self, number: int, entrants: Entrants, deadline: float
    ) -> dict[Task, list[list[float]]]:
        found = self._race(number, entrants, self.samples, deadline)
        return {task: found.samples[task.name] for task in entrants} if found else {}

    def comparison_s(self) -> float:
        runs = 6 if self._untuned_graphs else 4
        return 0.2 * len(self.numbers) + runs * (1 + self._pairs) * self._runs_s()

    @property
    def _pairs(self) -> int:
        return max(_FEWEST_SAMPLES - 1, self.samples // 2)

    def compare(self, number: int, deadline: float) -> Comparison | None:
        """Time the model alternately with its default schedules and with its best ones."""
        pairs = {}
        for task in self.tasks_of(number):
            best, default = task.leaderboard.best, task.leaderboard.default
            if best and not (best.library and default and default.library):
                self.warnings.append(f"{_NOT_COMPARED}, as a schedule of {task.name} was not built")
                return None
            if best and default:
                pairs[task] = [default, best]
        found = self._race(
            number, pairs, self._pairs, deadline, times_whole=True, finds_limits=True
        )
        if found is None:
            return None
        if len(found.whole[1]) < _FEWEST_PAIRS:
            self.warnings.append(f"{_NOT_COMPARED}, as the time ran out")
            return None
        kernels, bests = [], {}
        for task, (default, best) in pairs.items():
            by_default, tuned = found.samples[task.name]
            if not tuned:  # it is in a branch that was not taken
                continue
            ratio = 1.0 if best is default else paired_ratio(tuned, by_default)
            tuned_s, calls = median(tuned), found.calls[task.name]
            limit_s = task.limit_s or None
            kernels.append(
                KernelInModel(task.name, calls, tuned_s, tuned_s / ratio, limit_s, task.key)
            )
            bests[task] = task.leaderboard.best, ratio
        for name, samples in found.others.items():
            kernels.append(KernelInModel(name, found.calls[name], median(samples), median(samples)))
        kernels.sort(key=lambda kernel: -kernel.calls * kernel.tuned_s)
        is_tuned = any(best is not default for default, best in pairs.values())
        gain = speedup = paired_ratio(*found.whole[:2]) if is_tuned else 1.0
        for untuned in found.whole[2:]:
            speedup = paired_ratio(untuned, found.whole[1])
            if clearly_beats(untuned, found.whole[1]) and speedup < gain:
                self.warnings.append(
                    f"{self._name(number)} is slower with its measured choices about the graph "
                    f"than without; delete {CHOICES_FILE} from the database to drop them"
                )
        tuned_s, date = median(found.whole[1]), datetime.now(UTC).isoformat(timespec="seconds")
        times = ModelTimes(
            name=self._name(number),
            tuned_s=tuned_s,
            default_s=tuned_s * speedup,
            speedup=speedup,
            runs=len(found.whole[1]),
            kernels=tuple(kernels),
            threads=self._measurer.threads,
            date=date,
        )
        return Comparison(times, bests, gain, is_tuned and clearly_beats(*found.whole[:2]))

    def _name(self, number: int) -> str:
        """Return a unique name. A model with a range of sizes appears once for each tuned size."""
        names = list(map(_name_of, self._prepared.models))
        name = names[number]
        return name if names.count(name) == 1 else f"{name}@{names[: number + 1].count(name)}"

    def _race(
        self,
        number: int,
        entrants: Entrants,
        samples: int,
        deadline: float,
        *,
        times_whole: bool = False,
        finds_limits: bool = False,
    ) -> InModel | None:
        if not entrants:
            return None
        path, building = self._built[number]
        libraries = {t.name: tuple(str(c.library) for c in own) for t, own in entrants.items()}
        working_set = max(1, *(t.footprint.working_set for t in entrants)) * finds_limits
        grace_s = self._deadline - deadline if deadline < self._deadline else 0
        try:
            value_of(building.result())
            other = self._untuned_graph(number) if times_whole else None
            job = RaceInModel(
                path, libraries, samples, deadline, times_whole, working_set, other, grace_s
            )
            found: InModel = value_of(self._measurer.race_in_model(job, self._run_s(number)))
        except JobError as error:
            self._leave(number, str(error))
            return None
        if found.rates:
            _set_limits(list(entrants), found, found.rates)
        return found

    def _untuned_graph(self, number: int) -> PrepareModel | None:
        if number not in self._untuned_graphs:
            return None
        job, building = self._untuned_graphs[number]
        try:
            value_of(building.result())
        except JobError as error:
            self.warnings.append(
                f"the model's gain leaves out that of its graph's choices: {error}"
            )
            return None
        return job

    def _leave(self, number: int, cause: str) -> None:
        self.numbers.remove(number)
        self.warnings.append(f"the winners were not timed inside the model: {cause}")


def _set_limits(tasks: list[Task], found: InModel, rates: Rates) -> None:
    """Set each task's roofline time.

    Noise may lower the measured peak FLOP rate, so use a kernel's own rate if that is higher.
    """
    times = {t: median(own) for t in tasks if (own := found.samples[t.name][-1])}
    reached = (task.footprint.flops / seconds for task, seconds in times.items())
    rates = replace(rates, flops=max([rates.flops, *reached]))
    for task, seconds in times.items():
        task.limit_s = min(task.footprint.limit_s(rates), seconds)


def _name_of(model: Model) -> str:
    origin = model.origin
    is_file = origin and origin.program is None and isinstance(origin.onnx, Path)
    return str(origin.onnx.stem) if origin and is_file else model.name
