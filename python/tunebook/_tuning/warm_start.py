"""Starts a kernel's search from what is known: logged donors, and its siblings in this run."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tunebook._dispatch.donors import Donors
from tunebook._dispatch.transfer import Borrower, Loan
from tunebook._schedules.backends import Point, Sketch
from tunebook._tuning.candidates import Candidate
from tunebook._tuning.task import Task

# Candidates to take from MetaSchedule donors, from Ansor and AutoTVM, and from siblings in a round.
_DONORS, _TRANSLATIONS, _SIBLINGS = 4, 8, 2
# What the tuner's model learns from: this many records each, of this many workloads.
_RECORDS, _WORKLOADS = 48, 4

#: A point of a sketch, and where it comes from.
_Idea = tuple[Sketch, Point, str]


class Warming:
    def __init__(self, tasks: list[Task], library: Donors, target: Any) -> None:
        self._tasks, self._library, self._target = tasks, library, target
        self._borrowers: dict[Task, Borrower] = {}
        self._offered: set[tuple[Task, Candidate]] = set()

    def __call__(self, task: Task) -> None:
        """Queue candidates for a kernel whose round is beginning."""
        if task.ranked is not None:
            return
        if task not in self._borrowers:
            self._borrowers[task] = Borrower(task.mod, self._target, task.own, task.make_stock)
            if len(self._library) and not task.lanes.is_polishing:
                self._from_library(task, self._borrowers[task])
        _suggest(task, self._from_siblings(task, self._borrowers[task]), "sibling", _SIBLINGS)

    def _from_library(self, task: Task, borrower: Borrower) -> None:
        loans = borrower.loans(self._library, is_measured=True)
        _suggest(task, _ideas(loans), "borrowed", _DONORS)
        loans = borrower.translations(self._library, is_measured=True)
        _suggest(task, _ideas(loans), "translated", _TRANSLATIONS)
        for sketch, prior in self._priors(task).items():
            task.lanes.add(sketch).tuner._set_prior(prior)

    def _priors(self, task: Task) -> dict[Sketch, list[tuple[Point, float]]]:
        """Return the nearest workloads' points as this kernel's, with their relative speeds."""
        priors: dict[Sketch, list[tuple[Point, float]]] = defaultdict(list)
        fastest: dict[tuple[str, str], float] = {}
        donors = self._library.donors(task.mod, self._target, _RECORDS)
        for donor in itertools.islice(donors, _RECORDS * _WORKLOADS):
            if donor.file == task.record_file and donor.relation == "same":
                continue  # the tuner has been told these already
            best = fastest.setdefault((donor.key, donor.target), donor.cost_s)
            if len(fastest) > _WORKLOADS:
                break
            decoder = self._library.decoder(donor)
            decoded = decoder and decoder.decode(donor.trace)
            for sketch in task.own if decoded and not decoded[0].is_stock else ():
                if decoded and (point := sketch.carry(*decoded)):
                    priors[sketch].append((point, best / donor.cost_s))
        return priors

    def _from_siblings(self, task: Task, borrower: Borrower) -> Iterator[_Idea]:
        families = {sketch.family for sketch in task.lanes.leading}
        others = [t for t in self._tasks if t is not task and t.best is not t.default]
        for other in sorted(others, key=lambda t: abs(math.log((t.flops + 1) / (task.flops + 1)))):
            best = other.best
            if best is None or best.made is None or best.made[0].family not in families:
                continue
            if (task, best) not in self._offered:
                self._offered.add((task, best))
                for sketch, point in borrower.fit(*best.made, other.own, is_measured=True):
                    yield sketch, point, other.kernel.name


def _ideas(loans: Iterable[Loan]) -> Iterator[_Idea]:
    return ((loan.sketch, loan.point, f"{loan.donor.file}:{loan.donor.line}") for loan in loans)


def _suggest(task: Task, ideas: Iterable[_Idea], origin: str, count: int) -> None:
    """Queue the first ``count`` ideas that the kernel has not tried."""
    for sketch, point, source in ideas:
        count -= task.suggest(sketch, point, origin, {"from": source})
        if not count:
            return
