"""Answers the passes' graph choices from a database.

Layers of the same kind and shapes are one *site*. A site gets its own stored choice, or else may
borrow the choice that was measured for the same layer at the nearest batch size or length.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tvm.target import Target

from tunebook._dispatch.rule import Rule
from tunebook._kernels.choices import Asked, Question, Site
from tunebook._records import choices, files
from tunebook._records.choices import StoredChoice
from tunebook._records.plans import StoredPlan
from tunebook._records.sources import PathLike
from tunebook._tvm import targets

# A borrowed option must be expected to save this share of the default's time, and this much more
# for each doubling of a size between the two sites.
_LEAST_GAIN, _DOUBT = 0.02, 0.015

_log = logging.getLogger(__name__)


class GraphChoices:
    """The stored choices for one target. Only those of its device and its threads count."""

    def __init__(
        self,
        target: Target,
        db: Path | None = None,
        sources: Iterable[PathLike] = (),
        borrows: bool = True,
    ) -> None:
        self._target, self._db, self._borrows, rule = target, db, borrows, Rule(target)
        #: The choices in ``db``, which come first because its kernels were tuned for them.
        self._own: dict[Site, StoredChoice] = {}
        self._others: dict[Site, StoredChoice] = {}
        self._measured: dict[tuple[str, str], dict[Site, StoredChoice]] = defaultdict(dict)
        #: The plans of number formats, in the order in which they were stored.
        self.plans: list[StoredPlan] = []
        own = [db / files.CHOICES_FILE] if db and (db / files.CHOICES_FILE).is_file() else []
        for paths, table in ((own, self._own), (choices.files_at(sources), self._others)):
            for choice in (choice for path in paths for choice in choices.read(path)):
                has_our_threads = choice.target.get("num-cores") == rule.wanted.get("num-cores")
                if not has_our_threads or rule.device_rank(choice.target) != 0:
                    continue
                if isinstance(choice, StoredPlan):
                    self.plans.append(choice)
                else:
                    self._enter(choice, table)

    def store(self, question: Question, chosen: str, seconds: dict[str, float]) -> None:
        """Add a measured choice to ``db``."""
        times = ", ".join(f"{option}: {s * 1e3:.3f} ms" for option, s in seconds.items())
        _log.debug("%s takes %r (%s)", question.site, chosen, times)
        self._add([self._choice(question, chosen, seconds)])

    def store_plan(self, plan: StoredPlan) -> None:
        assert self._db is not None
        choices.add(self._db, [plan.line()])
        self.plans.append(plan)

    def store_unmeasured(self, asked: Iterable[Asked]) -> None:
        """Store the unmeasured answers too, so that the model keeps the kernels that were tuned.

        Otherwise a choice that is measured later could be borrowed here, and change those kernels.
        Questions with no graph variables only read an older release's choices, and are skipped.
        """
        new = {
            site: self.exact(site) or self._choice(each.question, each.answer, {})
            for each in asked
            if each.question.variables and (site := each.question.site) not in self._own
        }
        self._add(list(new.values()))

    def _choice(self, question: Question, chosen: str, seconds: dict[str, float]) -> StoredChoice:
        (kind, form, sizes), target = question.site, targets.as_json(self._target)
        costs = {option: float(question.costs[option]) for option in seconds}
        return StoredChoice(target, kind, form, [*sizes], chosen, question.default, seconds, costs)

    def _add(self, new: list[StoredChoice]) -> None:
        assert self._db is not None
        choices.add(self._db, [choice.line() for choice in new])
        for choice in new:
            self._enter(choice, self._own)

    def _enter(self, choice: StoredChoice, table: dict[Site, StoredChoice]) -> None:
        """Keep a site's first measured choice, so that merging databases changes no kernels."""
        site = Site(choice.kind, choice.form, tuple(choice.sizes))
        if site not in table or (choice.seconds and not table[site].seconds):
            table[site] = choice
        if choice.seconds:
            self._measured[site.kind, site.form].setdefault(site, choice)

    def exact(self, site: Site) -> StoredChoice | None:
        return self._own.get(site) or self._others.get(site)

    def __call__(self, question: Question) -> str:
        if question.layer:  # number formats change the outputs, so only a plan may set them
            return question.default
        if stored := self.exact(question.site):
            return stored.chosen if stored.chosen in question.costs else question.default
        return self._borrowed(question) if self._borrows else question.default

    def _borrowed(self, question: Question) -> str:
        site, default, costs = question.site, question.default, question.costs
        alike = self._measured.get((site.kind, site.form), {})
        near = [(_doublings(site, s), s) for s in alike if len(s.sizes) == len(site.sizes)]
        if not near:
            return default
        doublings, nearest = min(near)
        donor = alike[nearest]
        option = donor.chosen
        # If the donor kept its own default, it says nothing against this site's default.
        if option == donor.default or not {option, default} <= costs.keys() & donor.seconds.keys():
            return default
        # Predict the times here: the donor's, scaled by the ratio of the estimated costs.
        here, there = (
            costs[name] * donor.seconds[name] / donor.costs[name] for name in (option, default)
        )
        if here / there > 1 - _LEAST_GAIN - _DOUBT * doublings:
            return default
        _log.debug("%s borrows %r from %s", site, option, nearest)
        return option


def _doublings(a: Site, b: Site) -> float:
    return sum(abs(math.log2(x / y)) for x, y in zip(a.sizes, b.sizes, strict=True))
