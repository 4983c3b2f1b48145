"""Starts a kernel's search from what is known: logged donors, and its siblings in this run."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tunebook._dispatch.donors import Donors
from tunebook._dispatch.transfer import Borrower, Loan
from tunebook._schedules.backends import Point, Sketch
from tunebook._tuning.leaderboard import Candidate
from tunebook._tuning.task import Task

# Candidates to take from MetaSchedule donors, from Ansor and AutoTVM, and from siblings in a round.
_DONORS, _TRANSLATIONS, _SIBLINGS = 4, 8, 2
# What the tuner's model learns from: this many records each, of this many workloads.
_RECORDS, _WORKLOADS = 48, 4

#: A point of a sketch, and where it comes from.
_Idea = tuple[Sketch, Point, str]


class WarmStart:
    """Suggests points to the tasks. ``own_file`` is the record file of the run's database."""

    def __init__(self, tasks: list[Task], donors: Donors, target: Any, own_file: str) -> None:
        self._own_file = own_file
        self._tasks, self._donors, self._target = tasks, donors, target
        self._borrowers: dict[Task, Borrower] = {}
        self._offered: set[tuple[Task, Candidate]] = set()

    def __call__(self, task: Task) -> None:
        """Queue candidates for a kernel whose round is beginning."""
        if task.search.is_ranked:
            return
        if task not in self._borrowers:
            self._borrowers[task] = Borrower(
                task.mod, self._target, task.search.own_sketches, task.search.stock_sketches
            )
            if len(self._donors) and not task.search.is_polishing:
                self._from_donors(task, self._borrowers[task])
        _suggest(task, self._from_siblings(task, self._borrowers[task]), "sibling", _SIBLINGS)

    def _from_donors(self, task: Task, borrower: Borrower) -> None:
        loans = borrower.loans(self._donors, is_measured=True)
        _suggest(task, _ideas(loans), "borrowed", _DONORS)
        loans = borrower.translations(self._donors, is_measured=True)
        _suggest(task, _ideas(loans), "translated", _TRANSLATIONS)
        for sketch, prior in self._priors(task).items():
            task.search.set_prior(sketch, prior)

    def _priors(self, task: Task) -> dict[Sketch, list[tuple[Point, float]]]:
        """Return the nearest workloads' points as this kernel's, with their relative speeds."""
        priors: dict[Sketch, list[tuple[Point, float]]] = defaultdict(list)
        fastest: dict[tuple[str, str], float] = {}
        donors = self._donors.donors(task.mod, self._target, _RECORDS)
        for donor in itertools.islice(donors, _RECORDS * _WORKLOADS):
            if donor.file == self._own_file and donor.relation == "same":
                continue  # the tuner has been told these already
            best = fastest.setdefault((donor.key, donor.target), donor.cost_s)
            if len(fastest) > _WORKLOADS:
                break
            decoder = self._donors.decoder(donor)
            decoded = decoder and decoder.decode(donor.trace)
            if not decoded or decoded[0].is_stock:
                continue
            for sketch in task.search.own_sketches:
                if point := sketch.carry(*decoded):
                    priors[sketch].append((point, best / donor.cost_s))
        return priors

    def _from_siblings(self, task: Task, borrower: Borrower) -> Iterator[_Idea]:
        families = {sketch.family for sketch in task.search.leading_sketches}
        improved = (t for t in self._tasks if t.leaderboard.best is not t.leaderboard.default)
        others = [other for other in improved if other is not task]
        for other in sorted(others, key=lambda t: abs(math.log((t.flops + 1) / (task.flops + 1)))):
            best = other.leaderboard.best
            if best is None or best.made is None or best.made[0].family not in families:
                continue
            if (task, best) not in self._offered:
                self._offered.add((task, best))
                its_own = other.search.own_sketches
                for sketch, point in borrower.fit(*best.made, its_own, is_measured=True):
                    yield sketch, point, other.name


def _ideas(loans: Iterable[Loan]) -> Iterator[_Idea]:
    return ((loan.sketch, loan.point, f"{loan.donor.file}:{loan.donor.line}") for loan in loans)


def _suggest(task: Task, ideas: Iterable[_Idea], origin: str, count: int) -> None:
    """Queue the first ``count`` ideas that the kernel has not tried."""
    for sketch, point, source in ideas:
        if task.search.suggest(sketch, point, origin, source):
            count -= 1
        if not count:
            return
