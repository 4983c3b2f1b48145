"""One tuning run: shares the budget among the kernels, round by round."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from tunebook._compiler.kernels import Kernel, select
from tunebook._compiler.pipeline import is_graph
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.donors import Donors
from tunebook._dispatch.history import History
from tunebook._errors import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._records.sources import damage
from tunebook._tuning.finals import Finals
from tunebook._tuning.results import KernelResult, TuneResult
from tunebook._tuning.rounds import Rounds
from tunebook._tuning.settings import Settings
from tunebook._tuning.task import Task
from tunebook._tuning.trials import Trials
from tunebook._tuning.warm_start import Warming

# Left at the end for storing new times and for exiting.
_CLOSING_S = 0.4
# The share of the time limit that may go unused.
_SPARE = 0.05
# Choosing more candidates than this in one go would leave finished devices waiting.
_AT_ONCE = 4


class Run:
    def __init__(
        self,
        models: list[Any],
        settings: Settings,
        server: Forkserver,
        started: float,
        progress: Callable[[TuneResult], None] | None,
    ) -> None:
        self._settings, self._started, self._progress = settings, started, progress
        self._deadline = started + settings.limit_s - min(_CLOSING_S, settings.limit_s / 20)
        self._measurer = measurer = settings.measurer(server, self._deadline)
        target = measurer.target
        history = History(settings.db, must_exist=False)
        self._database = history.database
        self._database.check_writable()
        own = [self._database.record_file] if len(self._database) else []
        library = Donors([*own, *settings.sources])
        self._prepared = prepare_all(models, target, settings.shapes, settings.rewrite)
        kernels = select(self._prepared.kernels, settings.only, settings.skip)
        self._symbolic = [kernel for kernel in kernels if not kernel.is_tunable]
        kernels = [kernel for kernel in kernels if kernel.is_tunable]
        if not kernels:
            advice = ": give the shapes of its inputs" if self._symbolic else ""
            raise TunebookError(f"the model has no kernel with fixed shapes to tune{advice}")
        self._warnings = self._check_for_stock_records(history, kernels)
        self._warnings += damage(*library.loaded.bad_lines())

        self._trials = Trials(measurer, self._database)
        self._tasks = [
            Task(kernel, self._prepared, history, settings, measurer) for kernel in kernels
        ]
        self._finals = Finals(self._tasks, self._prepared, self._measurer, self._trials)
        warming = Warming(self._tasks, library, target)
        warm = warming if settings.is_guided or settings.sources else lambda _: None
        usual_trials = measurer.capacity // 4 if measurer.fleet else measurer.capacity
        self._rounds = Rounds(self._tasks, settings.scheduler, usual_trials, warm)
        self._search_s, self._has_run_out, self._is_stopped = 0.0, False, False
        uncovered = [task.kernel.name for task in self._tasks if task.ranked is None]
        if settings.rank_model and uncovered:
            names = ", ".join(uncovered)
            self._warnings.append(f"the rank model does not cover {names}; auto tunes them instead")

    def _check_for_stock_records(self, history: History, kernels: list[Kernel]) -> list[str]:
        database, is_rewritten = self._database, self._settings.rewrite
        if not is_rewritten or not any(is_graph(model.mod) for model in self._prepared.models):
            return []
        numbers = (n for key in database.keys() for n, _ in database.workloads(key))  # noqa: SIM118
        first = next((trial for number in numbers for trial in database.trials(number)), None)
        if first is None or first.notes is not None or any(history.find(k.mod) for k in kernels):
            return []
        return ["no record in the database fits; if stock TVM tuned this model, use --no-rewrite"]

    def tune(self) -> TuneResult:
        try:
            self._report()
            # The finals' length is an estimate. If they end well before the limit, search on.
            while self._search():
                self._finals.run(self._deadline)
                if self._deadline - time.monotonic() < _SPARE * self._settings.limit_s:
                    break
        finally:
            self._database.retime([change for task in self._tasks for change in task.retimings()])
            self._report()
        self._check_outcome()
        return self._result()

    def _search(self) -> bool:
        """Try candidates until it is time for the finals, and return whether any was tried."""
        before, most_s = self._trials.count, (self._deadline - time.monotonic()) / 3
        pipeline, reported = self._trials.pipeline, before
        while self._trials_left() > 0 and not self._is_stopped:
            end = self._deadline - min(self._finals.expected_s(), most_s)
            if time.monotonic() >= end:
                break
            stored = [(task, candidate) for task in self._tasks for candidate in task.to_revive]
            if stored:
                self._revive(stored[: self._measurer.capacity], end)
            elif (has_started := self._start_batch(end)) or len(pipeline):
                pipeline.advance(waits=not has_started)
            else:
                self._has_run_out = True
                break
            if stored or reported != self._trials.count:
                reported = self._trials.count
                self._report()
        pipeline.drain()
        return self._trials.count > before

    def _revive(self, entries: list[Any], end: float) -> None:
        self._warnings += self._trials.revive(entries, end)
        for task, candidate in entries:
            task.to_revive.remove(candidate)
            if candidate.library and not candidate.is_ours and self._settings.is_guided:
                task.polish(candidate)

    def _trials_left(self) -> float:
        return (self._settings.trials or math.inf) - sum(task.trials for task in self._tasks)

    def _start_batch(self, end: float) -> bool:
        started, pipeline = time.monotonic(), self._trials.pipeline
        most = _AT_ONCE if self._measurer.fleet else math.inf
        size = int(min(pipeline.room, self._trials_left() - len(pipeline), most))
        batch = self._rounds.next_batch(size) if size > 0 else []
        search_s = time.monotonic() - started
        self._search_s += search_s
        notes = {"round": self._rounds.number, "search_s": round(search_s / max(1, len(batch)), 4)}
        self._trials.start(batch, end, notes)
        return bool(batch)

    def _check_outcome(self) -> None:
        failures, tried = self._trials.failures, self._trials.count
        if tried and failures.total() == tried and not any(task.best for task in self._tasks):
            reasons = "".join(f"\n  {n} x {reason}" for reason, n in failures.most_common(3))
            raise TunebookError(f"all {tried} trials failed:{reasons}")
        if not any(task.candidates for task in self._tasks):
            cause = next((task.note for task in self._tasks if task.note), None)
            if cause is None and self._trials_left() <= 0:
                cause = "all earlier trials failed; ask for more trials"
            raise TunebookError(f"nothing was measured: {cause or 'the time ran out first'}")
        if missed := [task for task in self._tasks if not task.candidates and not task.trials]:
            count = f"{len(missed)} of {len(self._tasks)} kernels"
            self._warnings.append(f"{count} got no trial, and will compile with their defaults")
        origins = Counter(c.notes.get("origin") for task in self._tasks for c in task.candidates)
        if origins["translated"]:
            self._warnings.append(
                f"{origins['translated']} trials are translations of Ansor or AutoTVM tile sizes, "
                "not those tools' schedules; their times were measured here"
            )
        is_short = 0 < self._trials_left() < math.inf and self._has_run_out
        if is_short and self._settings.early_stopping is None:
            is_open = any(task.is_open for task in self._tasks)
            cause = "the scheduler picks no kernel" if is_open else "no candidate is left to try"
            self._warnings.append(f"the trials ended early, as {cause}")

    def _result(self) -> TuneResult:
        symbolic = (
            KernelResult(k.name, k.weight, 0, 0, 0, None, None, "its shapes are symbolic")
            for k in self._symbolic
        )
        return TuneResult(
            kernels=(*(task.result() for task in self._tasks), *symbolic),
            new_trials=self._trials.count,
            wall_s=time.monotonic() - self._started,
            threads=self._measurer.threads,
            failures=tuple(self._trials.failures.most_common(5)),
            warnings=tuple(
                dict.fromkeys(self._warnings + self._finals.warnings + self._measurer.warnings)
            ),
            search_s=self._search_s,
            devices=self._measurer.fleet.size if self._measurer.fleet else 0,
        )

    def _report(self) -> None:
        if self._progress is not None:
            try:
                self._progress(self._result())
            except StopIteration:
                self._is_stopped = True
