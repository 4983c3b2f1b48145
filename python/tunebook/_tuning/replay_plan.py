"""Decides what a replay measures: each record's kernel and candidate, or why it has none."""

import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.transfer import Borrower
from tunebook._errors import TunebookError
from tunebook._ir.analysis import calls_outside
from tunebook._records import notes
from tunebook._records.database import trial_of
from tunebook._records.loading import Loaded
from tunebook._records.notes import TrialNotes
from tunebook._records.old_tiles import OldRecord, read_old_record
from tunebook._schedules.backends import Sketch
from tunebook._schedules.decode import Decoder
from tunebook._schedules.traced import Stored
from tunebook._tuning.settings import Settings
from tunebook._tuning.sketch_search import Proposal
from tunebook._tuning.task import why_untunable
from tunebook._tvm import targets
from tunebook._tvm.upgrade import read_workload
from tunebook._tvm.workloads import normalize


@dataclass(frozen=True)
class PlannedRecord:
    """A logged record, and the proposal that measures it again."""

    #: A hash of the record, by which a resumed replay knows that it has been measured.
    name: str
    place: str
    old_s: float | None
    proposal: Proposal
    is_translated: bool


class PlannedKernel(NamedTuple):
    kernel: Kernel
    #: Whether it is built with vector math.
    vector_math: bool
    records: list[PlannedRecord]


class ReplayPlan:
    """The kernels and records that a replay will measure, and a count of those that it cannot."""

    def __init__(
        self, loaded: Loaded, top: int | None, models: list[Any], settings: Settings, target: Any
    ) -> None:
        self.target, self._kind = target, str(target.kind.name)
        self._log, self._top, self._settings = loaded.log, top, settings
        self.kernels: list[PlannedKernel] = []
        self.skipped: Counter[str] = Counter()
        self._seen: Counter[str] = Counter()
        modules: dict[int, list[int]] = defaultdict(list)
        old: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row in range(len(self._log)):
            stored = self._log.row(row)
            if stored.module is not None:
                modules[stored.module].append(row)
            elif stored.format == "metaschedule":
                self.skipped["with no workload file"] += 1
            else:
                old[stored.format, stored.workload].append(row)
        noted = ((note.workload, note.notes()) for note in notes.read(loaded.sources))
        with_math = {workload for workload, own in noted if own and own.vector_math}
        for module, rows in modules.items():
            self._add_stored(module, rows, self._log.module(module).identity in with_math)
        self._add_translated([row for rows in old.values() for row in self._best(rows)], models)

    def _old_s(self, row: int) -> float | None:
        stored = self._log.row(row)
        return None if stored.status else stored.mean_s

    def _best(self, rows: list[int]) -> list[int]:
        if self._top is None:
            return rows
        return sorted(filter(self._old_s, rows), key=lambda row: self._old_s(row) or 0)[: self._top]

    def _planned(
        self, row: int, content: str, sketch: Sketch, point: Any, extra: TrialNotes
    ) -> PlannedRecord:
        self._seen[content] += 1
        stored = self._log.row(row)
        name, place = f"{content}:{self._seen[content]}", f"{stored.file}:{stored.line}"
        proposal = Proposal(sketch, point, "replay", replace(extra, replayed=name, source=place))
        return PlannedRecord(
            name, place, self._old_s(row), proposal, stored.format != "metaschedule"
        )

    def _add_stored(self, module: int, rows: list[int], vector_math: bool) -> None:
        trials = {row: trial_of(self._log, row) for row in rows}
        own = [row for row in rows if (trials[row].target or {}).get("kind", "llvm") == self._kind]
        if len(own) < len(rows):
            self.skipped["for another kind of target"] += len(rows) - len(own)
        if not (own := self._best(own)):
            return
        saved = self._log.module(module)
        try:
            kernel = Kernel(
                saved.key, normalize(read_workload(self._log.module_line(module).decode()))
            )
            if not kernel.is_tunable:
                raise TunebookError(why_untunable(kernel))
            if calls_outside(kernel.mod["main"]):
                raise TunebookError("it calls code of its own, and a log is only data")
        except TunebookError as error:
            self.skipped[f"of a workload that cannot run: {error}"] += len(own)
            return
        decoder, here, records = Decoder(kernel.mod, self.target), targets.as_json(self.target), []
        for row in own:
            trial = trials[row]
            sketch = Stored(trial.trace, is_retargeted=trial.target != here)
            # Store the sketch and the point, so that tuning can resume from the new database.
            decoded = decoder.decode(trial.trace)
            extra = (
                TrialNotes(sketch=decoded[0].name, point=decoded[1]) if decoded else TrialNotes()
            )
            content = notes.trial_id(trial.trace, [saved.identity, trial.target])
            records.append(self._planned(row, content, sketch, {}, extra))
        self.kernels.append(PlannedKernel(kernel, vector_math, records))

    def _add_translated(self, rows: list[int], models: list[Any]) -> None:
        if not rows:
            return
        settings = self._settings
        kernels = prepare_all(
            models, self.target, settings.shapes, settings.rewrite, settings.dims
        ).kernels
        borrowers = {k.name: (k, Borrower(k.mod, self.target)) for k in kernels if k.is_tunable}
        by_extents = defaultdict(list)
        for name, (_, borrower) in borrowers.items():
            for extents in borrower.extents():
                by_extents[extents].append(name)
        chosen: dict[str, dict[str, PlannedRecord]] = defaultdict(dict)
        for row in sorted(rows, key=lambda row: self._old_s(row) or math.inf):
            old = read_old_record(self._log.text(row))
            if old is None:
                self.skipped["with no tiling of a matmul or a direct 2-D convolution"] += 1
                continue
            names = [name for extents in old.extents() for name in by_extents.get(extents, ())]
            if not names and (spec := old.kernel()):
                if spec not in borrowers:
                    kernel = Kernel(spec, normalize(named_kernel(spec)))
                    borrowers[spec] = kernel, Borrower(kernel.mod, self.target)
                names = [spec]
            causes = [self._translate(row, old, borrowers[n][1], chosen[n]) for n in names]
            if all(causes):
                cause = "whose kernel is in no --model, and cannot be rebuilt from the log"
                self.skipped[causes[0] if causes else cause] += 1
        for name, records in chosen.items():
            if records:
                kernel = borrowers[name][0]
                self.kernels.append(PlannedKernel(kernel, settings.rewrite, list(records.values())))

    def _translate(
        self, row: int, old: OldRecord, borrower: Borrower, own: dict[str, PlannedRecord]
    ) -> str:
        """Add a record's translation, or else return why not."""
        sketch = borrower.tiles
        if sketch is None:
            return "of a kernel that has no sketch with tiles for this target"
        point = sketch.translate(old.tiling, is_measured=True)
        if not point:
            return "whose tiles have no translation that the kernel's sketch allows"
        if str(point) in own:
            return "with the same translation as a record that was no slower"
        content = hashlib.sha256(self._log.text(row) + str(point).encode()).hexdigest()[:32]
        own[str(point)] = self._planned(row, content, sketch, point, TrialNotes(translated=True))
        return ""
