"""One tuning run: sets up the tasks, drives the loop within the budget, and reports."""

import math
import time
from collections.abc import Callable
from typing import Any

from tunebook._compiler.kernels import Kernel, select
from tunebook._compiler.pipeline import is_graph
from tunebook._compiler.prepared import Prepared
from tunebook._dispatch.donors import Donors
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._dispatch.history import History
from tunebook._dispatch.lookup import Dispatch
from tunebook._errors import TunebookError
from tunebook._measure.footprint import footprints
from tunebook._measure.measurer import Measurer
from tunebook._records.notes import TrialNotes
from tunebook._records.sources import damage
from tunebook._schedules.given import is_given
from tunebook._schedules.templates import name_of
from tunebook._tuning.finals import Finals
from tunebook._tuning.graph_search import Graphs, GraphSearch, Narrowing
from tunebook._tuning.leaderboard import Candidate
from tunebook._tuning.loop import Loop
from tunebook._tuning.measurements import Request
from tunebook._tuning.model_races import ModelRaces
from tunebook._tuning.results import NOT_REACHED, KernelResult, TuneResult
from tunebook._tuning.settings import Settings
from tunebook._tuning.task import Task, why_untunable
from tunebook._tuning.task_scheduler import Batch, TaskScheduler
from tunebook._tuning.warm_start import WarmStart

# Storing new times rewrites the record file, which takes up to this many times as long as reading.
_REWRITING = 2
# The share of the time limit that may go unused.
_SPARE = 0.05
# Choosing more candidates than this at once would leave idle devices waiting.
_AT_ONCE = 4
# When the search ends, candidates that are built by then have this long to be timed.
_GRACE_S = 2.0

_TIME_IS_UP = "the time ran out"
_TRIALS_ARE_USED = "the trials that were asked for are used up"
_CALLER_STOPPED = "the progress callback ended the search"


def run_tuning(
    models: list[Any],
    settings: Settings,
    measurer: Measurer,
    started: float,
    progress: Callable[[TuneResult], None] | None = None,
    narrowing: Narrowing | None = None,
) -> TuneResult:
    """Settle the choices about the graphs, then tune the kernels. Time counts from ``started``."""
    opened = time.monotonic()
    history = History(settings.db, must_exist=False)
    deadline = settings.deadline(started) - _REWRITING * (time.monotonic() - opened)
    history.database.check_writable()
    record_file = history.database.record_file
    own = [record_file] if len(history.database) else []
    dispatch = Dispatch(None, [*own, *settings.sources], borrows=True)
    stored = GraphChoices(measurer.target, record_file.parent, settings.sources)
    graphs = GraphSearch(settings, measurer, stored, dispatch).run(models, deadline, narrowing)
    donors = dispatch.donors()
    return _Run(graphs, history, donors, settings, measurer, started, deadline, progress).tune()


class _Run:
    """Tunes the kernels of prepared models."""

    def __init__(
        self,
        graphs: Graphs,
        history: History,
        donors: Donors,
        settings: Settings,
        measurer: Measurer,
        started: float,
        deadline: float,
        progress: Callable[[TuneResult], None] | None,
    ) -> None:
        self._settings, self._measurer = settings, measurer
        self._started, self._deadline, self._progress = started, deadline, progress
        self._database = database = history.database
        prepared, self._precision = graphs.prepared, graphs.precision
        kernels = select(prepared.kernels, settings.only, settings.skip)
        if any(is_given(kernel.mod) for kernel in kernels):
            raise TunebookError(
                "a Schedule has its loops already; tune its kernel, with the steps as space="
            )
        self._untunable = [kernel for kernel in kernels if not kernel.is_tunable]
        kernels = [kernel for kernel in kernels if kernel.is_tunable]
        if not kernels:
            raise TunebookError(_nothing_to_tune(self._untunable))
        self._warnings = damage(*donors.loaded.bad_lines()) + graphs.warnings
        if _may_be_stocks(history, prepared, kernels):
            self._warnings.append(
                "no record in the database fits; if stock TVM tuned this model, use --no-rewrite"
            )

        sizes = footprints(prepared) if measurer.times_on_host else {}
        self._tasks = [
            Task(kernel, prepared, history, settings, measurer, sizes.get(kernel.name), deadline)
            for kernel in kernels
        ]
        if settings.rank_model and (
            names := [t.name for t in self._tasks if not t.search.is_ranked]
        ):
            self._warnings.append(
                f"the rank model does not cover {', '.join(names)}; auto tunes them instead"
            )
        self._loop = Loop(measurer, database, started)
        self._models = ModelRaces(prepared, self._tasks, measurer, settings.limit_s, graphs.by_rule)
        self._finals = Finals(self._tasks, measurer, self._loop, self._models)
        warm_start = WarmStart(self._tasks, donors, measurer.target, str(database.record_file))
        is_warm = (settings.is_guided or settings.sources) and not settings.space
        self._scheduler = TaskScheduler(
            self._tasks,
            settings.scheduler,
            measurer.capacity // 4 if measurer.is_remote else measurer.capacity,
            warm_start if is_warm else lambda _: None,
            stops_early=settings.trials is None,
        )
        self._search_s, self._most_finals_s, self._is_stopped = 0.0, math.inf, False
        #: Why the search was last given nothing to measure.
        self._ended_because = self._stopped_early = ""

    def tune(self) -> TuneResult:
        try:
            self._report()
            self._begin()
            told = 0
            # The finals may end well before the time limit. If so, resume the search.
            while self._search() > told:
                told = self._loop.trials
                self._finals.run(self._deadline)
                left_s = self._deadline - time.monotonic()
                if left_s < max(_SPARE * self._settings.limit_s, 2 * self._finals.expected_s()):
                    break
                self._most_finals_s = math.inf
        finally:
            self._store_finals()
            self._report()
        self._require_a_result()
        self._warn_of_shortfalls()
        return self._result()

    def _begin(self) -> None:
        """Time the best stored records and the defaults, then profile the models."""
        self._most_finals_s = (self._deadline - time.monotonic()) / 3
        if not self._reached_limit(self._end_of_search()):
            self._models.begin(self._deadline)
        self._time_again([(t, leader) for t in self._tasks for leader in t.earlier_leaders])
        if self._measurer.is_remote or (len(self._tasks) == 1 and not self._models.numbers):
            return
        self._loop.run(lambda room: self._ask(self._scheduler.ask_defaults, room), self._report)
        defaults = ((task, task.leaderboard.default) for task in self._tasks)
        self._time_again(
            [(t, default) for t, default in defaults if default and not default.library]
        )
        if not self._reached_limit(end := self._end_of_search()):
            self._models.profile(end)
        if self._loop.trials or not self._reached_limit(end):
            self._models.begin_untuned_graphs()

    def _time_again(self, stored: list[tuple[Task, Candidate]]) -> None:
        def ask(room: int) -> list[Request]:
            if self._reached_limit(end := self._end_of_search()):
                return []
            taken = [stored.pop(0) for _ in range(min(room, len(stored)))]
            return [Request(task, candidate, end) for task, candidate in taken]

        self._loop.run(ask, self._report)

    def _search(self) -> int:
        """Try candidates until it is time for the finals, and return the run's trials so far."""
        self._loop.run(lambda room: self._ask(self._scheduler.ask, room), self._report)
        return self._loop.trials

    def _store_finals(self) -> None:
        winners = []
        for task in self._tasks:
            task.leaderboard.set_losers_behind()
            # A winner in the notes outranks any stored time. So if the notes have one, this run's
            # winner must replace it, even if it was not timed inside the model.
            if (winner := task.leaderboard.winner) and (
                task in self._finals.in_model or next(self._database.winners(task.number), None)
            ):
                winners.append((task.number, winner.trial))
        self._database.retime([new for task in self._tasks for new in task.take_new_times()])
        self._database.note_finals(winners, self._finals.model_times)

    def _ask(self, ask: Callable[[int], Batch], room: int) -> list[Request]:
        started, end = time.monotonic(), self._end_of_search()
        if limit := self._reached_limit(end):
            self._ended_because = limit
            return []
        unclaimed = self._trials_left() - sum(task.search.pending for task in self._tasks)
        size = int(min(room, unclaimed, _AT_ONCE if self._measurer.is_remote else math.inf))
        batch = ask(size) if size > 0 else []
        search_s = time.monotonic() - started
        self._search_s += search_s
        if not batch:
            causes = (
                task.closed_because or "the scheduler picks no kernel" for task in self._tasks
            )
            self._ended_because = "; ".join(dict.fromkeys(causes))
            return []
        notes = TrialNotes(
            tuner=self._settings.tuner_name,
            seed=self._settings.seed,
            space=", ".join(map(name_of, self._settings.space)) or None,
            round=self._scheduler.round,
            search_s=round(search_s / len(batch), 4),
        )
        grace_s = min(_GRACE_S, self._deadline - end) if end < math.inf else 0
        return [Request(task, proposal, end, notes, grace_s) for task, proposal in batch]

    def _end_of_search(self) -> float:
        return self._deadline - min(self._finals.expected_s(), self._most_finals_s)

    def _trials_left(self) -> float:
        return (self._settings.trials or math.inf) - sum(task.tally.trials for task in self._tasks)

    def _reached_limit(self, end: float) -> str | None:
        if self._trials_left() <= 0:
            return _TRIALS_ARE_USED
        if self._is_stopped:
            return _CALLER_STOPPED
        return _TIME_IS_UP if time.monotonic() >= end else None

    def _require_a_result(self) -> None:
        failures, tried = self._loop.failures, self._loop.trials
        has_best = any(task.leaderboard.best for task in self._tasks)
        if tried and failures.total() == tried and not has_best:
            reasons = "".join(f"\n  {n} x {reason}" for reason, n in failures.most_common(3))
            raise TunebookError(f"all {tried} trials failed:{reasons}")
        has_plan = self._precision is not None and self._precision.error is not None
        if not has_plan and not any(task.leaderboard.candidates for task in self._tasks):
            earlier = {task.why_no_record() for task in self._tasks} - {NOT_REACHED}
            details = [*sorted(earlier), *self._loop.warnings, *self._measurer.warnings]
            lines = "".join(f"\n  {detail}" for detail in details)
            raise TunebookError(f"nothing was measured, as {self._ended_because}{lines}")

    def _warn_of_shortfalls(self) -> None:
        tasks, cause = self._tasks, self._ended_because
        if missed := sum(task.result().note == NOT_REACHED for task in tasks):
            self._warnings.append(f"{missed} of {len(tasks)} kernels got no trial, as {cause}")
        if translated := sum(task.tally.translated for task in tasks):
            self._warnings.append(
                f"{translated} trials are translations of Ansor or AutoTVM tile sizes, not those "
                "tools' schedules; their times were measured anew"
            )
        if cause not in (_TIME_IS_UP, _TRIALS_ARE_USED, _CALLER_STOPPED):
            self._stopped_early = cause
        was_asked_to_end = cause in (_TIME_IS_UP, _CALLER_STOPPED) or self._settings.early_stopping
        if 0 < self._trials_left() < math.inf and not was_asked_to_end:
            self._warnings.append(f"the trials ended early, as {cause}")

    def _result(self) -> TuneResult:
        untunable = (
            KernelResult(kernel.name, kernel.weight, 0, 0, 0, None, None, why_untunable(kernel))
            for kernel in self._untunable
        )
        parts = self._loop, self._models, self._finals, self._measurer
        warnings = [*self._warnings, *(warning for part in parts for warning in part.warnings)]
        return TuneResult(
            kernels=(*(task.result() for task in self._tasks), *untunable),
            new_trials=self._loop.trials,
            wall_s=time.monotonic() - self._started,
            threads=self._measurer.threads,
            failures=tuple(self._loop.failures.most_common(5)),
            warnings=tuple(dict.fromkeys(warnings)),
            search_s=self._search_s,
            devices=self._measurer.devices if self._measurer.is_remote else 0,
            models=tuple(self._finals.model_times),
            stopped_early=self._stopped_early,
            precision=self._precision,
        )

    def _report(self) -> None:
        if self._progress is not None:
            try:
                self._progress(self._result())
            except StopIteration:
                self._is_stopped = True


def _nothing_to_tune(untunable: list[Kernel]) -> str:
    if not untunable:
        return "the model has no kernel to tune"
    if any(None in shape for kernel in untunable for shape in kernel.shapes):
        return "the model has no kernel with fixed shapes to tune: give the shapes of its inputs"
    return f"{untunable[0].name} cannot be tuned: {why_untunable(untunable[0])}"


def _may_be_stocks(history: History, prepared: Prepared, kernels: list[Kernel]) -> bool:
    """Tell whether stock TVM seems to have made the database, for kernels without our rewrites."""
    is_rewritten = prepared.rewrite and any(is_graph(model.mod) for model in prepared.models)
    if not is_rewritten or any(history.find(kernel.mod) for kernel in kernels):
        return False
    database, keys = history.database, history.database.keys()
    numbers = [number for key in keys for number, _ in database.workloads(key)]
    first = next(database.ranked(numbers, None), None)
    return first is not None and first.notes is None
