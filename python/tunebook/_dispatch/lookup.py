"""Chooses a kernel's schedule as ``rule`` says: its own best record, or a borrowed one."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._compiler.kernels import Kernel
from tunebook._dispatch.donors import Donors
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._dispatch.history import History
from tunebook._dispatch.rule import Rule
from tunebook._dispatch.transfer import Borrower, Loan
from tunebook._records.database import Trial
from tunebook._records.sources import PathLike, as_paths
from tunebook._schedules.given import is_given

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """A kernel's schedule, and where it came from."""

    #: The module that the schedule's trace applies to.
    workload: tvm.IRModule
    schedule: Schedule
    #: An exact record has a trial, a borrowed schedule a loan, and a pinned one neither.
    trial: Trial | None = None
    loan: Loan | None = None
    #: For messages: the donor, or how the record's device or threads differ from the target's.
    note: str = ""


class Dispatch:
    """Looks up schedules in a database and in further logs. Records from both rank equally."""

    def __init__(self, db: PathLike | None, sources: Iterable[PathLike], borrows: bool) -> None:
        self.history = None if db is None else History(db)
        self._sources, self._borrows = as_paths(sources), borrows
        self.logs = [*([] if db is None else [db]), *self._sources]
        self._donors: tuple[int, Donors] | None = None
        if self._sources:
            self.donors()  # so that a wrong path is named at once

    def donors(self) -> Donors:
        """Return all the records, read again if the database has grown."""
        count = len(self.history.database) if self.history else 0
        if self._donors is None or self._donors[0] != count:
            own = [self.history.database.record_file] if self.history and count else []
            self._donors = count, Donors([*own, *self._sources])
        return self._donors[1]

    def choices(self, target: Target) -> GraphChoices:
        """Return the stored graph choices, which give a model the kernels that were tuned."""
        folder = self.history.database.record_file.parent if self.history else None
        return GraphChoices(target, folder, self._sources, self._borrows)

    def answer(self, mod: tvm.IRModule, target: Target) -> Answer | str:
        """Return the kernel's schedule, or else why there is none."""
        if is_given(mod):
            return "it keeps the loops of the Schedule that was given"
        if exact := self._exact(mod, target):
            return exact
        if not Kernel("", mod).is_tunable:
            return "its sizes are not fixed, so it has a schedule that suits any"
        if not self.logs:
            return ""
        if not self._borrows:
            return self._why_not_exact(mod, target)
        if not len(donors := self.donors()):
            return "no successful record"
        borrower = Borrower(mod, target)
        if borrowed := borrower.schedule(donors):
            loan, schedule = borrowed
            return Answer(mod, schedule, loan=loan, note=str(loan))
        return borrower.refusal or donors.lack(mod, target)

    def _exact(self, mod: tvm.IRModule, target: Target) -> Answer | None:
        stores: list[History | Donors] = [self.history] if self.history else []
        if self._sources:
            stores.append(self.donors())
        found = list(filter(None, (next(store.exact(mod, target), None) for store in stores)))
        if not found:
            return None
        rule = Rule(target)
        best = min(found, key=lambda exact: rule.order(exact.trial))
        _log.debug("exact record: %s:%d", best.trial.file, best.trial.line)
        return Answer(best.workload, best.schedule, best.trial, note=rule.remark(best.trial))

    def _why_not_exact(self, mod: tvm.IRModule, target: Target) -> str:
        trials = []
        if self.history:
            for number, _ in self.history.find(mod):
                trials += self.history.database.trials(number)
        if self._sources:
            trials += [donor.trial for donor in self.donors().own(mod, None)]
        rule = Rule(target)
        causes = Counter(rule.objection(t) or "has a trace that does not replay" for t in trials)
        if not causes:
            return "no exact record"
        return f"each of its records {' or '.join(cause for cause, _ in causes.most_common())}"
