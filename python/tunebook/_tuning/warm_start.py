"""Seeds a kernel's search from *donors* (logged records) and *siblings* (this run's kernels).

This kernel's default already suits its sizes, so only the knobs where the other kernel's best
differs from its own default are copied. The trials of similar kernels also become a prior for the
tuner.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tunebook._dispatch.donors import Donor, Donors
from tunebook._dispatch.transfer import Borrower, Loan
from tunebook._schedules.backends import Point, Sketch
from tunebook._tuning.leaderboard import Candidate
from tunebook._tuning.task import Task

# How many candidates to take from each source: MetaSchedule donors' whole points, donors' changes
# to their defaults, Ansor and AutoTVM records, and siblings (in each round).
_DONORS, _CHANGES, _TRANSLATIONS, _SIBLINGS = 2, 3, 8, 2
# The prior has up to this many records from each of this many workloads.
_RECORDS, _WORKLOADS = 48, 4
# A sibling needs this many successful trials to be a useful prior.
_FEWEST_TRIALS = 6

#: A point of a sketch, and where it comes from.
_Idea = tuple[Sketch, Point, str]
_Priors = dict[Sketch, list[tuple[Point, float]]]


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
            priors: _Priors = defaultdict(list)
            if len(self._donors) and not task.search.is_polishing:
                self._from_donors(task, self._borrowers[task], priors)
            self._add_siblings(task, priors)
            for sketch, prior in priors.items():
                task.search.set_prior(sketch, prior[: _RECORDS * _WORKLOADS])
        _suggest(task, self._from_siblings(task, self._borrowers[task]), "sibling", _SIBLINGS)

    def _from_donors(self, task: Task, borrower: Borrower, priors: _Priors) -> None:
        loans = _ideas(borrower.loans(self._donors, is_measured=True))
        _suggest(task, loans, "borrowed", _DONORS)
        fastest: dict[tuple[str, str], Donor] = {}
        changes: list[_Idea] = []
        for donor in self._nearest(task):
            best = fastest.setdefault((donor.key, donor.target), donor)
            if len(fastest) > _WORKLOADS:
                break
            decoder = self._donors.decoder(donor)
            decoded = decoder and decoder.decode(donor.trace)
            if not decoded or decoded[0].is_stock:
                continue
            for sketch in task.search.own_sketches:
                if point := sketch.carry(*decoded):
                    priors[sketch].append((point, best.cost_s / donor.cost_s))
            if donor is best:
                changes += _changed(task, *decoded, f"{donor.file}:{donor.line}")
        if missing := _suggest(task, changes, "borrowed", _CHANGES):
            _suggest(task, loans, "borrowed", missing)
        translations = borrower.translations(self._donors, is_measured=True)
        _suggest(task, _ideas(translations), "translated", _TRANSLATIONS)

    def _nearest(self, task: Task) -> Iterator[Donor]:
        donors = self._donors.donors(task.mod, self._target, _RECORDS)
        for donor in itertools.islice(donors, _RECORDS * _WORKLOADS):
            if donor.file != self._own_file or donor.relation != "same":  # its tuner has seen these
                yield donor

    def _siblings(self, task: Task) -> list[Task]:
        """Return the kernels whose best is in a sketch family of this one, nearest FLOPs first."""
        families = {sketch.family for sketch in task.search.leading_sketches}
        others = [
            other
            for other in self._tasks
            if other is not task and (best := other.leaderboard.best) and best.made
            if best.made[0].family in families
        ]
        return sorted(others, key=lambda t: abs(math.log((t.flops + 1) / (task.flops + 1))))

    def _add_siblings(self, task: Task, priors: _Priors) -> None:
        tried = ([c for c in t.leaderboard.candidates if c.made] for t in self._siblings(task))
        for own in itertools.islice((t for t in tried if len(t) >= _FEWEST_TRIALS), _WORKLOADS):
            own.sort(key=lambda candidate: candidate.cost)
            for candidate, sketch in itertools.product(own[:_RECORDS], task.search.own_sketches):
                if candidate.made and (point := sketch.carry(*candidate.made)):
                    priors[sketch].append((point, own[0].cost / candidate.cost))

    def _from_siblings(self, task: Task, borrower: Borrower) -> Iterator[_Idea]:
        for other in self._siblings(task):
            best = other.leaderboard.best
            assert best is not None
            assert best.made is not None
            if best is other.leaderboard.default or (task, best) in self._offered:
                continue
            self._offered.add((task, best))
            if changed := _changed(task, *best.made, other.name):
                yield from changed
            else:
                fitted = borrower.fit(*best.made, other.search.own_sketches, is_measured=True)
                yield from ((sketch, point, other.name) for sketch, point in fitted)


def _changed(task: Task, donor: Sketch, point: Point, source: str) -> list[_Idea]:
    """Apply the donor's changes from its default to this kernel's default, where allowed."""
    if donor.is_stock:
        return []
    ideas, its_default = [], donor.guesses()[0]
    for sketch in task.search.leading_sketches:
        if carried := sketch.carry(donor, point):
            changes = {k: carried[k] for k in carried if point.get(k) != its_default.get(k)}
            changed = sketch.settled(sketch.guesses()[0] | changes)
            if changed != sketch.guesses()[0] and sketch.allowed(changed):
                ideas.append((sketch, changed, source))
    return ideas


def _ideas(loans: Iterable[Loan]) -> Iterator[_Idea]:
    return ((loan.sketch, loan.point, f"{loan.donor.file}:{loan.donor.line}") for loan in loans)


def _suggest(task: Task, ideas: Iterable[_Idea], origin: str, count: int) -> int:
    """Queue up to ``count`` untried ideas, and return how many fewer than that were queued."""
    for sketch, point, source in ideas:
        if task.search.suggest(sketch, point, origin, source):
            count -= 1
        if not count:
            break
    return count
