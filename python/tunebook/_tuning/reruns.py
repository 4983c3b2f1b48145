"""Decides what a replay measures: each record's kernel and candidate, or why it has none."""

import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.transfer import Borrower
from tunebook._errors import TunebookError
from tunebook._records import notes
from tunebook._records.database import trial_of
from tunebook._records.loading import Loaded
from tunebook._records.old_tiles import OldRecord, read_old_record
from tunebook._schedules.analysis import calls_outside
from tunebook._schedules.backends import Sketch
from tunebook._schedules.decode import Decoder
from tunebook._schedules.traced import Stored
from tunebook._tuning.lanes import Proposal
from tunebook._tuning.settings import Settings
from tunebook._tvm import targets
from tunebook._tvm.upgrade import read_workload
from tunebook._tvm.workloads import normalize


@dataclass(frozen=True)
class Rerun:
    #: Names the record by its content, so that a later run knows that it has been measured.
    name: str
    place: str
    old_s: float | None
    proposal: Proposal
    is_translated: bool


class Reruns:
    def __init__(
        self, loaded: Loaded, top: int | None, models: list[Any], settings: Settings, target: Any
    ) -> None:
        self.target, self._kind = target, str(target.kind.name)
        self._log, self._top, self._settings = loaded.log, top, settings
        #: Each kernel, whether it is built with vector math, and what to measure for it.
        self.kernels: list[tuple[Kernel, bool, list[Rerun]]] = []
        self.skipped: Counter[str] = Counter()
        self._seen: Counter[str] = Counter()
        modules: dict[int, list[int]] = defaultdict(list)
        old: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row in range(len(self._log)):
            _, _, format, key, _, _, _, _, module = self._log.row(row)
            if module is not None:
                modules[module].append(row)
            elif format == "metaschedule":
                self.skipped["with no workload file"] += 1
            else:
                old[format, key].append(row)
        noted = notes.read(loaded.sources)
        with_math = {note.workload for note in noted if b'"vector_math":true' in note.line}
        for module, rows in modules.items():
            self._add_stored(module, rows, self._log.module(module)[1] in with_math)
        self._add_translated([row for rows in old.values() for row in self._best(rows)], models)

    def _old_s(self, row: int) -> float | None:
        mean_s, status = self._log.row(row)[5:7]
        return None if status else mean_s

    def _best(self, rows: list[int]) -> list[int]:
        if self._top is None:
            return rows
        return sorted(filter(self._old_s, rows), key=lambda row: self._old_s(row) or 0)[: self._top]

    def _rerun(
        self, row: int, content: str, sketch: Sketch, point: Any, extra: dict[str, Any]
    ) -> Rerun:
        self._seen[content] += 1
        file, line, format, *_ = self._log.row(row)
        name, place = f"{content}:{self._seen[content]}", f"{file}:{line}"
        proposal = Proposal(
            sketch, point, "replay", None, {"replayed": name, "from": place, **extra}
        )
        return Rerun(name, place, self._old_s(row), proposal, format != "metaschedule")

    def _add_stored(self, module: int, rows: list[int], vector_math: bool) -> None:
        trials = {row: trial_of(self._log, row) for row in rows}
        own = [row for row in rows if (trials[row].target or {}).get("kind", "llvm") == self._kind]
        self.skipped += Counter({"for another kind of target": len(rows) - len(own)})
        if not (own := self._best(own)):
            return
        key, identity, _ = self._log.module(module)
        try:
            kernel = Kernel(key, normalize(read_workload(self._log.module_line(module).decode())))
            if not kernel.is_tunable:
                raise TunebookError("its shapes are symbolic")
            if calls_outside(kernel.mod["main"]):
                raise TunebookError("it calls code of its own, and a log is only data")
        except TunebookError as error:
            self.skipped[f"of a workload that cannot run: {error}"] += len(own)
            return
        decoder, here, reruns = Decoder(kernel.mod, self.target), targets.as_json(self.target), []
        for row in own:
            trial = trials[row]
            sketch = Stored(trial.trace, is_retargeted=trial.target != here)
            # With these, tuning can go on from the new database.
            decoded = decoder.decode(trial.trace)
            extra = {"sketch": decoded[0].name, "point": decoded[1]} if decoded else {}
            content = notes.trial_id(trial.trace, [identity, trial.target])
            reruns.append(self._rerun(row, content, sketch, {}, extra))
        self.kernels.append((kernel, vector_math, reruns))

    def _add_translated(self, rows: list[int], models: list[Any]) -> None:
        if not rows:
            return
        settings = self._settings
        kernels = prepare_all(models, self.target, settings.shapes, settings.rewrite).kernels
        borrowers = {k.name: (k, Borrower(k.mod, self.target)) for k in kernels if k.is_tunable}
        by_extents = defaultdict(list)
        for name, (_, borrower) in borrowers.items():
            for extents in borrower.extents():
                by_extents[extents].append(name)
        chosen: dict[str, dict[str, Rerun]] = defaultdict(dict)
        for row in sorted(rows, key=lambda row: self._old_s(row) or math.inf):
            old = read_old_record(self._log.text(row))
            if old is None:
                self.skipped["of no matmul or direct 2-D convolution"] += 1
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
        for name, reruns in chosen.items():
            if reruns:
                self.kernels.append((borrowers[name][0], settings.rewrite, list(reruns.values())))

    def _translate(
        self, row: int, old: OldRecord, borrower: Borrower, own: dict[str, Rerun]
    ) -> str:
        """Add a record's translation, or else return why not."""
        sketch = borrower.tiles
        point = sketch and sketch.translate(old.tiling, is_measured=True)
        if not sketch or not point:
            return "of a kernel too small for tiles"
        if str(point) in own:
            return "with the same translation as a faster record"
        content = hashlib.sha256(self._log.text(row) + str(point).encode()).hexdigest()[:32]
        own[str(point)] = self._rerun(row, content, sketch, point, {"translated": True})
        return ""
