"""The state of one kernel's tuning: what was tried, what is best, and what to try next."""

import functools
import json
import math
import zlib
from collections import deque
from dataclasses import replace
from statistics import fmean
from typing import Any

from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import Prepared
from tunebook._dispatch.history import History
from tunebook._measure.jobs import Subject
from tunebook._measure.measurer import Measurer
from tunebook._records.database import Trial
from tunebook._records.notes import trace_digest, trace_text
from tunebook._schedules import backends
from tunebook._schedules.backends import Point, Sketch, backend_of
from tunebook._tuning.candidates import Candidate
from tunebook._tuning.lanes import Lanes, Proposal
from tunebook._tuning.ranked import Ranked, covered
from tunebook._tuning.results import KernelResult
from tunebook._tuning.settings import Settings
from tunebook._tvm import meta_schedule
from tunebook._tvm.targets import as_json
from tunebook.search._significance import is_faster

# A kernel is given up after this many failures with no success.
_MOST_FAILURES = 32


class Task:
    def __init__(
        self,
        kernel: Kernel,
        prepared: Prepared,
        history: History,
        settings: Settings,
        measurer: Measurer,
    ) -> None:
        self.kernel, self.flops, self._settings = kernel, kernel.flops, settings
        target = prepared.target
        self.target = as_json(target)
        self.number, line = history.add(kernel.mod)
        self.mod = mod = history.module(line)
        self.record_file = str(history.database.record_file)
        self.subject = Subject(
            line, json.dumps(self.target), prepared.rewrite, measurer.new_path(".reference")
        )
        seed = zlib.crc32(f"{settings.seed} {kernel.name}".encode())
        self.own = backends.own_sketches(mod, target)
        self.make_stock = functools.cache(lambda: backends.stock_sketches(mod, target))
        horizon = settings.horizon(len(prepared.kernels), measurer.devices)
        self.lanes = Lanes(self.own, self.make_stock, settings, seed, horizon)
        # On a GPU, only stock's sketches have tiles to search.
        for sketch in self.make_stock() if backend_of(target).leads_with_stock else ():
            self.lanes.lead_with(sketch)
        #: None unless a rank model covers the kernel.
        self.ranked: Ranked | None = None
        if model := settings.rank_model:
            known = covered(self.lanes.leading, model) or covered(self.make_stock(), model)
            self.ranked = Ranked(self.lanes, known, settings, seed) if known else None
        #: Proposals that go before the tuners': suggestions, and those that a deadline cut off.
        self.queue: deque[Proposal] = deque()
        #: The best time after each round that it took part in, by the round's number.
        self.rounds: dict[int, float | None] = {}
        self.trials = self.failed = self.pending = 0
        #: This run's trials since the best last changed.
        self.stale = 0
        self.trial_s = 0.3
        self.has_case = self.has_tried_default = self.is_used_up = False
        self.note = ""
        self.best: Candidate | None = None
        self.default: Candidate | None = None
        #: The times of the last race of finalists, for the report.
        self.final_s: dict[Candidate, float] = {}
        self.candidates: list[Candidate] = []
        #: Those of them that have a library.
        self.built: list[Candidate] = []
        #: What each program or trace that needs no second trial cost, by its digest.
        self.known: dict[str, list[float]] = {}
        self._recall(history)
        #: Records of earlier runs and other tools to build and time before anything new is tried.
        self.to_revive = self._leaders(history, prepared)

    def _recall(self, history: History) -> None:
        for trial in history.database.trials(self.number):
            notes, times = trial.notes or {}, list(trial.run_secs)
            if trial.target != self.target:
                continue
            if trial.notes is not None and notes.get("origin") != "replay":
                self.trials += 1
                self.failed += not times
            if isinstance(number := notes.get("round"), int):
                known = filter(None, (self.rounds.get(number), fmean(times) if times else None))
                self.rounds[number] = min(known, default=None)
            # A default that failed gets another try, since the cause was probably not the kernel.
            if not times and notes.get("origin") == "default":
                continue
            for digest in filter(
                None, (notes.get("program"), trace_digest(trace_text(trial.trace)))
            ):
                self.known[str(digest)] = times
            self.lanes.remember(str(notes.get("sketch")), notes.get("point"), times)
            if times and trial.notes is not None:
                self.candidates.append(Candidate(trial, is_ours=True, scaled=times))
                if notes.get("origin") == "default":
                    self.default, self.has_tried_default = self.candidates[-1], True

    def _leaders(self, history: History, prepared: Prepared) -> list[Candidate]:
        leaders = sorted(self.candidates, key=lambda candidate: candidate.cost)[:1]
        for trial in history.database.ranked([self.number], self.target):
            is_foreign = trial.notes is None or trial.target != self.target
            if is_foreign and meta_schedule.can_serve(trial.trace, prepared.target):
                foreign = Candidate(trial, is_ours=False, scaled=list(trial.run_secs))
                self.candidates.append(foreign)
                return [*leaders, foreign]
        return leaders

    def propose_default(self) -> Proposal:
        self.has_tried_default = True
        self.pending += 1
        return self.lanes.default()

    def propose(self) -> Proposal | None:
        """Return None if nothing can be proposed until pending trials are in, or ever."""
        if self.stale + self.pending >= (self._settings.early_stopping or math.inf):
            return None
        proposal = self.queue.popleft() if self.queue else (self.ranked or self.lanes).propose()
        self.pending += proposal is not None
        return proposal

    def suggest(self, sketch: Sketch, point: Point, origin: str, notes: dict[str, Any]) -> bool:
        """Queue a point from elsewhere, and return whether it was new."""
        lane = self.lanes.add(sketch)
        try:
            is_new = lane.tuner._reserve(point)
        except ValueError:
            return False  # a sketch of the same outline has the lane, with other values
        if is_new:
            self.queue.append(lane.proposal(point, origin, notes))
        return is_new

    def credit(self, digest: str, proposal: Proposal) -> None:
        """Give a program that was measured already the rank that a model has now given it."""
        for candidate in self.candidates:
            if "rank" in proposal.notes and candidate.notes.get("program") == digest:
                candidate.trial = replace(
                    candidate.trial, notes={**proposal.notes, **candidate.notes}
                )

    def polish(self, foreign: Candidate) -> None:
        """Search on from a record that we did not make, now that it has been timed here."""
        sketch = backends.Traced(foreign.trace)
        lane = self.lanes.add(sketch)
        lane.tell(sketch.guesses()[0], foreign.scaled)
        lane.is_polishing = self._settings.tuner == "droplet"
        self.known[trace_digest(trace_text(foreign.trace))] = foreign.scaled

    def judge(
        self,
        candidate: Candidate,
        library: str,
        rival: Candidate | None,
        samples: list[list[float]],
    ) -> None:
        """Take in a challenger's samples, and those of the best of its time, timed beside it."""
        drift, best = rival.drift(samples[1]) if rival else 1.0, self.best
        candidate.scale([time / drift for time in samples[0]])
        candidate.library = library
        self.built.append(candidate)
        if rival is not None:
            rival.keep_if_lower(samples[1])
        if best is None or (
            rival is best and is_faster(samples[0], samples[1], self._settings.pvalue)
        ):
            if best is None or candidate.cost < 0.99 * best.cost:
                self.stale = 0
            self.best = candidate

    @property
    def is_open(self) -> bool:
        is_hopeless = self.best is None and self.failed >= _MOST_FAILURES and self.has_tried_default
        return not (self.note or self.is_used_up or is_hopeless)

    def retimings(self) -> list[tuple[int, Trial, list[float]]]:
        changed = [c for c in self.candidates if c.is_ours and tuple(c.times) != c.trial.run_secs]
        changes = [(self.number, replace(c.trial, trace=c.trace), c.times) for c in changed]
        for candidate in changed:
            candidate.trial = replace(candidate.trial, run_secs=tuple(candidate.times))
        return changes

    def result(self) -> KernelResult:
        def seconds(candidate: Candidate | None) -> float | None:
            return None if candidate is None else self.final_s.get(candidate, candidate.cost)

        best = self.best or min(self.candidates, key=lambda c: c.cost, default=None)
        note = self.note or ("" if best else "every trial failed" if self.failed else "not reached")
        name, weight = self.kernel.name, self.kernel.weight
        times = seconds(best), seconds(self.default)
        groups: dict[str, float] = {}
        grouped = [candidate for candidate in self.candidates if "group" in candidate.notes]
        for candidate in sorted(grouped, key=lambda c: seconds(c) or 0):
            groups.setdefault(str(candidate.notes["group"]), seconds(candidate) or 0)
        rank = best.notes.get("rank") if best else None
        counts = self.trials, self.failed
        return KernelResult(name, weight, self.flops, *counts, *times, note, rank, groups)
