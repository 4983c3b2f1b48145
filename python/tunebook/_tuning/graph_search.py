"""Measures the choices that passes would make by rule, before any kernel is tuned.

The sites are taken in order of their share of the work. For each, the part of the graph that it
affects is cut out and built with every option that has a chance, and the options race.
"""

import logging
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from tunebook._compiler.cutout import cut_out
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.lifting import without_weights
from tunebook._compiler.prepared import Prepared, prepare_again, prepare_all
from tunebook._compiler.ranges import sample_sizes
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._ir.calls import dtype_of
from tunebook._ir.flow import shape_at
from tunebook._kernels.choices import Asked, Question, Site, by_rule
from tunebook._measure.cutout_jobs import BuildCutout, Inputs, RaceCutouts, weights_file
from tunebook._measure.jobs import Failure
from tunebook._measure.measurer import Measurer
from tunebook._records import choices
from tunebook._records.choices import StoredChoice
from tunebook._records.database import Database
from tunebook._tuning.settings import Settings
from tunebook._tvm import targets
from tunebook._tvm.lock import tvm_lock

# The share of the time that the graph may take, and what a trial counts as where only those are
# limited. A site that is under way may go on to this many times the share.
_TIME_SHARE, _TRIAL_S, _OVERRUN = 0.3, 0.2, 1.3
# What a site is expected to take until one has been measured.
_FIRST_SITE_S = 2.0
# A site is worth measuring with this share of a model's work, and this many multiply-adds.
_LEAST_SHARE, _LEAST_WORK = 0.015, 1e7
# An option that the rule puts this far behind its default is not worth building.
_HOPELESS = 1.3
# A challenger must usually take less than this share of the time, and win so many turns that an
# equal would do that by chance with this probability at most.
_CLEAR_WIN, _CHANCE = 0.96, 0.01

_log, _progress = logging.getLogger(__name__), logging.getLogger("tunebook.progress")


@dataclass(frozen=True)
class _Stake:
    """A site where it first arises, with its share of its models' work."""

    asked: Asked
    model: int
    share: float


class GraphSearch:
    """Prepares models with the choices that a database has, and adds those that it lacks."""

    def __init__(self, settings: Settings, measurer: Measurer, database: Database) -> None:
        self._settings, self._measurer = settings, measurer
        self._folder = database.record_file.parent
        self._stored = GraphChoices(measurer.target, self._folder, settings.sources)
        own = [database.record_file] if len(database) else []
        self._logs = tuple(map(str, [*own, *settings.sources]))
        self._tried: set[Site] = set()
        self._site_s: list[float] = []
        #: The library with the best answers so far, for the variables that they are about.
        self._incumbents: dict[Any, str] = {}
        self.warnings: list[str] = []
        #: The models as they are prepared with no database, where a choice makes them differ.
        self.by_rule: Prepared | None = None

    def prepare(self, models: Sequence[Any], deadline: float) -> Prepared:
        settings, started = self._settings, time.monotonic()
        arguments = self._measurer.target, settings.shapes, settings.rewrite, settings.dims
        prepared = prepare_all(models, *arguments, self._stored, keeps_questions=True)
        first = prepared
        # Patterns select kernels by name, and other choices would give other kernels.
        if not (self._measurer.is_remote or settings.only or settings.skip):
            now = time.monotonic()
            # About half of the preparation has to be repeated.
            left_s = min(deadline - now, _TRIAL_S * (settings.trials or math.inf))
            budget_s = _TIME_SHARE * (left_s - (now - started) / 2)
            # An option may bring questions of its own.
            while self._measure_all(prepared, now + budget_s, now + _OVERRUN * budget_s):
                prepared = prepare_again(prepared, self._stored)
        self._note_the_rest(prepared)
        if any(a.answer != a.question.default for own in prepared.asked for a in own):
            self.by_rule = replace(prepare_again(first, by_rule), asked=[])
        return replace(prepared, asked=[])

    def _measure_all(self, prepared: Prepared, end: float, deadline: float) -> bool:
        """Measure sites until the time is up, and return whether there was any."""
        stakes = [s for s in _stakes(prepared) if self._is_open(s.asked.question.site)]
        answers = {a.question.site: a.answer for own in prepared.asked for a in own}
        model_bytes: dict[int, int] = {}
        before = len(self._tried)
        for number, stake in enumerate(stakes, 1):
            started, site = time.monotonic(), stake.asked.question.site
            if started + median(self._site_s or [_FIRST_SITE_S]) > end:
                break
            _progress.info("measuring choice %d of %d: %s", number, len(stakes), site)
            model = prepared.models[stake.model]
            if stake.model not in model_bytes:
                model_bytes[stake.model] = sum(w.nbytes for w in without_weights(model.mod)[1])
            self._tried.add(site)
            self._measure(stake.asked, model, model_bytes[stake.model], answers, deadline)
            self._site_s.append(time.monotonic() - started)
        while self._incumbents:
            _delete(self._incumbents.popitem()[1])
        return len(self._tried) > before

    def _is_open(self, site: Site) -> bool:
        stored = self._stored.exact(site)
        return site not in self._tried and not (stored and stored.seconds)

    def _measure(
        self,
        asked: Asked,
        model: Model,
        model_bytes: int,
        answers: dict[Site, str],
        deadline: float,
    ) -> None:
        """Race one site's options. The outcome is stored, and entered in ``answers``."""
        question, site = asked.question, asked.question.site
        with tvm_lock:
            cutout = cut_out(asked.graph, question.variables)
            if cutout is None:
                return
            inputs = self._inputs(cutout, model)
            content = pickle.dumps(without_weights(cutout))
        libraries = self._build(asked, content, answers, deadline)
        if len(libraries) > 1 and answers[site] in libraries:
            job = RaceCutouts(tuple(libraries.values()), inputs, model_bytes)
            outcome = self._measurer.race_cutouts(job, deadline)
            if outcome and isinstance(outcome.value, Failure):
                self.warnings.append(f"the options for {site} were not timed: {outcome.value}")
            elif outcome:
                answers[site] = self._settle(
                    question, dict(zip(libraries, outcome.value, strict=True))
                )
        if answers[site] in libraries:
            self._incumbents[tuple(question.variables)] = libraries.pop(answers[site])
        for library in libraries.values():
            _delete(library)

    def _inputs(self, cutout: Any, model: Model) -> tuple[Inputs, ...]:
        wanted = {k: v for k, v in (self._settings.sizes or {}).items() if k in model.bounds}
        points = sample_sizes(model, wanted) if model.bounds else [{}]
        return tuple(
            tuple(
                (tuple(shape_at(x, sizes) or ()), str(dtype_of(x))) for x in cutout["main"].params
            )
            for sizes in points
        )

    def _build(
        self, asked: Asked, cutout: bytes, answers: dict[Site, str], deadline: float
    ) -> dict[str, str]:
        """Return the library of each option that could be built, the incumbent's first."""
        question, site, measurer = asked.question, asked.question.site, self._measurer
        path = Path(measurer.new_path(".cutout"))
        path.write_bytes(cutout)
        libraries = {}
        if (variables := tuple(question.variables)) in self._incumbents:
            libraries[answers[site]] = self._incumbents.pop(variables)
        same = str(path), asked.pass_name, str(measurer.target), site
        jobs = {
            option: BuildCutout(*same, answers | {site: option}, self._logs, measurer.new_library())
            for option in dict.fromkeys([answers[site], *_worth_building(question)])
            if option not in libraries
        }
        outcomes = measurer.build_cutouts(list(jobs.values()), deadline)
        path.unlink()
        for (option, job), outcome in zip(jobs.items(), outcomes, strict=True):
            if outcome and isinstance(outcome.value, Failure):
                self.warnings.append(f"the option {option!r} for {site} failed: {outcome.value}")
            elif outcome and outcome.value:
                libraries[option] = job.library
        return libraries

    def _settle(self, question: Question, results: dict[str, list[float] | Failure]) -> str:
        samples = {}
        for option, result in results.items():
            if isinstance(result, Failure):
                self.warnings.append(f"the option {option!r} for {question.site} failed: {result}")
            elif result:
                samples[option] = result
        if not samples:
            return next(iter(results))
        chosen, seconds = winner(samples)
        times = ", ".join(f"{option}: {s * 1e3:.3f} ms" for option, s in seconds.items())
        _log.debug("%s takes %r (%s)", question.site, chosen, times)
        self._store([self._choice(question, chosen, seconds)])
        return chosen

    def _note_the_rest(self, prepared: Prepared) -> None:
        """Store every other answer too, or a later donor could change the kernels that we tune."""
        rest = {}
        for asked in (asked for own in prepared.asked for asked in own):
            site = asked.question.site
            if site not in self._stored.own:
                rest[site] = self._stored.exact(site) or self._choice(
                    asked.question, asked.answer, {}
                )
        self._store(list(rest.values()))

    def _choice(self, question: Question, chosen: str, seconds: dict[str, float]) -> StoredChoice:
        (kind, form, sizes), target = question.site, targets.as_json(self._measurer.target)
        costs = {option: float(question.costs[option]) for option in seconds}
        return StoredChoice(target, kind, form, [*sizes], chosen, question.default, seconds, costs)

    def _store(self, new: list[StoredChoice]) -> None:
        choices.add(self._folder, [choice.line() for choice in new])
        for choice in new:
            self._stored.add(choice)


def winner(samples: dict[str, list[float]]) -> tuple[str, dict[str, float]]:
    """Return the option to take, and each one's seconds. The first is the incumbent.

    A sample is only compared with the incumbent's of the same turn, so drift cancels.
    """
    incumbent, usual = next(iter(samples.items()))
    ratios = {
        option: [a / b for a, b in zip(own, usual, strict=False)] for option, own in samples.items()
    }
    seconds = {option: median(own) * median(usual) for option, own in ratios.items()}
    clear = [
        option
        for option, own in ratios.items()
        if median(own) < _CLEAR_WIN and _chance_of_wins(own) <= _CHANCE
    ]
    return min(clear, key=seconds.__getitem__, default=incumbent), seconds


def _chance_of_wins(ratios: list[float]) -> float:
    """The sign test, which a few disturbed samples cannot sway."""
    losses = sum(ratio >= 1 for ratio in ratios)
    return sum(math.comb(len(ratios), n) for n in range(losses + 1)) / (1 << len(ratios))


def _cost(question: Question) -> float:
    return question.costs[question.default]


def _worth_building(question: Question) -> list[str]:
    limit = _HOPELESS * _cost(question)
    return [option for option, cost in question.costs.items() if cost <= limit]


def _stakes(prepared: Prepared) -> list[_Stake]:
    """Return the sites that are worth measuring, the largest share first."""
    found: dict[Site, _Stake] = {}
    for number, own in enumerate(prepared.asked):
        work, first = defaultdict[Site, float](float), dict[Site, Asked]()
        for asked in own:
            work[asked.question.site] += _cost(asked.question)
            first.setdefault(asked.question.site, asked)
        if max(work.values(), default=0) < _LEAST_WORK:
            continue
        # The sites miss the other kernels, and the kernels miss those that are written by hand.
        total = sum({tuple(a.question.variables): _cost(a.question) for a in own}.values())
        if not prepared.models[number].bounds:
            total = max(total, sum(k.calls[number] * k.steps for k in prepared.kernels))
        for site, asked in first.items():
            if work[site] >= _LEAST_WORK and len(_worth_building(asked.question)) > 1:
                stake = found.get(site, _Stake(asked, number, 0))
                found[site] = replace(stake, share=stake.share + work[site] / total)
    return sorted((s for s in found.values() if s.share >= _LEAST_SHARE), key=lambda s: -s.share)


def _delete(library: str) -> None:
    for path in (library, weights_file(library)):
        Path(path).unlink(missing_ok=True)
