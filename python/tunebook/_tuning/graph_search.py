"""Decides which graph choices to measure, before any kernel is tuned.

A pass that can lower a layer in several ways (direct or Winograd convolution, say) asks a
*question*. Layers of the same kind and shapes are one *site*, and share an answer. Sites are
measured in order of their share of the work, and ``options`` finds the fastest answer for each.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from tunebook._compiler.prepared import Prepared, at_sample_sizes, prepare_again, prepare_all
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._dispatch.lookup import Dispatch
from tunebook._kernels.choices import Answers, Asked, Site, by_rule
from tunebook._measure.cutouts import CutoutBuilder, cutout_of
from tunebook._measure.measurer import Measurer
from tunebook._runtime.signature import Precision
from tunebook._tuning.options import fastest_options, promising
from tunebook._tuning.settings import Settings

# Graph choices get this share of the run's time, and a site that has started may overrun that by
# this factor. If only the trials are limited, the run's time is taken to be this many seconds per
# trial.
_TIME_SHARE, _OVERRUN, _TRIAL_S = 0.3, 1.3, 0.2
# The expected seconds for a site, until the first has been measured.
_FIRST_SITE_S = 2.0
# A site is worth measuring with this share of a model's work, and this many multiply-adds.
_LEAST_SHARE, _LEAST_WORK = 0.015, 1e7

_progress = logging.getLogger("tunebook.progress")


class Graphs(NamedTuple):
    """The models with their graph choices made, at the sizes to tune."""

    prepared: Prepared
    #: The models with the default graph choices, or None if no choice differs from its default.
    by_rule: Prepared | None
    warnings: list[str]
    precision: Precision | None = None


class Narrowed(NamedTuple):
    """A model's plan of number formats."""

    prepared: Prepared
    answers: Answers
    precision: Precision
    warnings: Sequence[str]


#: Plans the formats of a prepared model, given the run's deadline.
Narrowing = Callable[["GraphSearch", Prepared, float], Narrowed]


class GraphSearch:
    """Prepares models with the ``stored`` choices, and adds those that are missing."""

    def __init__(
        self, settings: Settings, measurer: Measurer, stored: GraphChoices, dispatch: Dispatch
    ) -> None:
        self.settings, self._measurer, self.stored = settings, measurer, stored
        self.builder = CutoutBuilder(measurer, dispatch, settings.sizes or {})
        #: The seconds that each site has taken to measure in this run.
        self._site_s: dict[Site, float] = {}
        self._closed: set[Site] = set()

    def run(
        self, models: Sequence[Any], deadline: float, narrowing: Narrowing | None = None
    ) -> Graphs:
        settings, started = self.settings, time.monotonic()
        arguments = self._measurer.target, settings.shapes, settings.rewrite, settings.dims
        prepared = first = prepare_all(models, *arguments, self.stored, keeps_questions=True)
        # Preparing the models again, with the measured choices, takes about half as long.
        again_s = (time.monotonic() - started) / 2
        answers: Answers = self.stored
        precision = None
        if narrowing:
            prepared, answers, precision, warnings = narrowing(self, prepared, deadline)
            prepared = prepare_again(prepared, answers)
            self.builder.warnings += warnings
            # The plan's error was measured with this pass's current choices, so they must not
            # change.
            passes = {each.pass_name for each in prepared.asked[0] if each.question.layer}
            self._closed = {a.question.site for a in prepared.asked[0] if a.pass_name in passes}
        left_s = min(deadline - time.monotonic(), _TRIAL_S * (settings.trials or math.inf))
        prepared = self.measure(prepared, answers, _TIME_SHARE * (left_s - again_s))
        asked = [asked for own in prepared.asked for asked in own]
        self.stored.store_unmeasured([each for each in asked if not each.question.layer])
        differs = any(each.answer != each.question.default for each in asked)
        unmeasured = self._at_sample_sizes(prepare_again(first, by_rule)) if differs else None
        return Graphs(self._at_sample_sizes(prepared), unmeasured, self.builder.warnings, precision)

    def measure(self, prepared: Prepared, answers: Answers, budget_s: float) -> Prepared:
        """Measure the choices that are not stored yet, and return the models with the winners."""
        settings, now = self.settings, time.monotonic()
        # ``only`` and ``skip`` select kernels by name, and other choices would change the kernels.
        if self._measurer.is_remote or settings.only or settings.skip or settings.space:
            return prepared
        # Choosing an option can raise new questions, so repeat until no site is left.
        while self._measure_sites(prepared, answers, now + budget_s, now + _OVERRUN * budget_s):
            _progress.info("preparing the model with the measured choices")
            prepared = prepare_again(prepared, answers)
        return prepared

    def _at_sample_sizes(self, prepared: Prepared) -> Prepared:
        return at_sample_sizes(replace(prepared, asked=[]), self.settings.sizes)

    def _measure_sites(
        self, prepared: Prepared, answers: Answers, end: float, deadline: float
    ) -> bool:
        """Measure sites, starting none that would end after ``end``. Tell if any was measured."""
        sites = [(n, a) for n, a in _heavy_sites(prepared) if self._is_open(a.question.site)]
        for done, (number, asked) in enumerate(sites):
            started, question = time.monotonic(), asked.question
            if started + median(self._site_s.values() or [_FIRST_SITE_S]) > end:
                return done > 0
            _progress.info("measuring choice %d of %d: %s", done + 1, len(sites), question.site)
            if cutout := cutout_of(prepared.models[number], [asked], answers):
                (chosen,), seconds = fastest_options(cutout, self.builder, self.settings, deadline)
                if seconds:
                    self.stored.store(question, chosen, {key: s for (key,), s in seconds.items()})
            self._site_s[question.site] = time.monotonic() - started
        return bool(sites)

    def _is_open(self, site: Site) -> bool:
        stored = self.stored.exact(site)
        is_done = site in self._site_s or site in self._closed
        return not is_done and not (stored and stored.seconds)


def _heavy_sites(prepared: Prepared) -> list[tuple[int, Asked]]:
    """Return the model and the first question of each site worth measuring, the heaviest first."""
    first, shares = dict[Site, tuple[int, Asked]](), defaultdict[Site, float](float)
    for number, own in enumerate(prepared.asked):
        work = defaultdict[Site, float](float)
        for asked in own:
            # A question with no graph variables exists only to read an older release's stored
            # choice, so there is nothing to measure.
            if (
                (question := asked.question).variables
                and not question.layer
                and len(promising(question)) > 1
            ):
                work[question.site] += question.costs[question.default]
                first.setdefault(question.site, (number, asked))
        if heavy := [site for site in work if work[site] >= _LEAST_WORK]:
            # A kernel's work is unknown if its sizes vary. Then use the total of the sites alone.
            total = sum(work.values())
            if not prepared.models[number].bounds:
                total = sum(kernel.calls[number] * kernel.steps for kernel in prepared.kernels)
            for site in heavy:
                shares[site] += work[site] / max(total, work[site])
    worthwhile = (site for site in shares if shares[site] >= _LEAST_SHARE)
    return [first[site] for site in sorted(worthwhile, key=lambda site: -shares[site])]
