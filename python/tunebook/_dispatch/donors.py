"""Finds the records in some logs that a kernel could borrow from, the most promising first."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm.target import Target

from tunebook import _core
from tunebook._dispatch.rule import Exact, Rule, replayed
from tunebook._errors import TunebookError
from tunebook._ir.analysis import describe
from tunebook._kernels.tiles.shape import main_operation
from tunebook._records.database import Trial, workload_key
from tunebook._records.loading import load
from tunebook._records.old_tiles import Extents, OldRecord, read_old_record
from tunebook._records.records import parse_target
from tunebook._records.sources import PathLike, find_sources
from tunebook._rows import Hit
from tunebook._schedules.decode import Decoder
from tunebook._tvm import targets
from tunebook._tvm.upgrade import read_workload
from tunebook._tvm.workloads import workload_line

# Of each workload and target, this many of the best records are kept.
_KEPT = 128
# A record ties with the default schedule if the default takes at most this multiple of its time.
_TIE = 1.02


@dataclass(frozen=True)
class Donor:
    """A record, and how it relates to the kernel that asked."""

    file: str
    line: int
    format: str
    key: str
    target: str
    cost_s: float
    text: bytes
    module: int | None
    #: 0 for the same device, 1 for another.
    distance: int
    #: How many times larger the kernel is, if the donor's sizes divide its own.
    factor: float | None = None
    #: "same" sizes, sizes that it "divides", "near" sizes, "other tail" (the same main operation
    #: with another epilogue) or "translated" (from Ansor or AutoTVM).
    relation: str = "same"

    @property
    def trace(self) -> Any:
        return json.loads(self.text)[1][0]

    @property
    def trial(self) -> Trial:
        trace, times, target, args_info = json.loads(self.text)[1]
        return Trial(trace, tuple(times), target, args_info, None, self.file, self.line)

    @property
    def shapes(self) -> str:
        parts = json.loads(self.key)[1:] if self.module is not None else []
        return ", ".join("x".join(map(str, part)) for part in parts if isinstance(part, list))

    @property
    def device(self) -> str:
        return targets.device_name(self.trial.target) if self.module is not None else self.target


class Donors:
    """The best records of some logs, read once, and the workloads and decoders that they need."""

    def __init__(self, paths: Iterable[PathLike]) -> None:
        self.loaded = load(find_sources(paths), top=_KEPT)
        self._log = self.loaded.log
        self._modules: dict[int, tvm.IRModule | None] = {}
        self._decoders: dict[tuple[int, str], Decoder | None] = {}
        self._operations: dict[str, Any] = {}
        self._leaders = functools.cache(self._find_leaders)
        self._old = functools.cache(self._index_old)

    def __len__(self) -> int:
        return len(self._log)

    def module(self, donor: Donor) -> tvm.IRModule | None:
        if donor.module is not None and donor.module not in self._modules:
            try:
                line = self._log.module_line(donor.module).decode()
                self._modules[donor.module] = read_workload(line)
            except TunebookError:
                self._modules[donor.module] = None
        return None if donor.module is None else self._modules[donor.module]

    def decoder(self, donor: Donor) -> Decoder | None:
        key = donor.module or 0, donor.target
        if key not in self._decoders:
            mod, target = self.module(donor), targets.from_record(json.loads(donor.text)[1][2])
            self._decoders[key] = None if mod is None or target is None else Decoder(mod, target)
        return self._decoders[key]

    def is_tie(self, donor: Donor) -> bool:
        """Tell whether a record is its kernel's default schedule, or is hardly faster than that."""
        if (decoder := self.decoder(donor)) is None:
            return False
        target = parse_target(donor.target)
        hits = self._log.best(donor.key, target, "metaschedule", (False, False), _KEPT)
        for rival in map(self._donor, hits):
            is_close = donor.cost_s <= rival.cost_s <= _TIE * donor.cost_s
            if is_close and rival.target == donor.target and decoder.is_default(rival.trace):
                return True
        return False

    def own(self, mod: tvm.IRModule, target: Target | None) -> list[Donor]:
        """Return the records of this very kernel, by device and then by time.

        With a target, those for other kinds of target are left out.
        """
        key, wanted = workload_key(workload_line(mod)), target and parse_target(str(target))
        hits = self._log.best(key, wanted, "metaschedule", (False, False), len(self) or 1)
        found = sorted((self._donor(hit, 1.0, key) for hit in hits), key=_by_rule)
        stored = {donor.module: self.module(donor) for donor in found}
        same = {
            n for n, one in stored.items() if one is not None and tvm_ffi.structural_equal(one, mod)
        }
        return [donor for donor in found if donor.module in same]

    def exact(self, mod: tvm.IRModule, target: Target) -> Iterator[Exact]:
        """Yield the kernel's exact records, best first."""
        own = self.own(mod, target)
        stored = list({donor.module: self.module(donor) for donor in own}.values())
        for trial in Rule(target).serving(donor.trial for donor in own):
            if exact := replayed(trial, stored, target):
                yield exact

    def donors(self, mod: tvm.IRModule, target: Target, each: int) -> Iterator[Donor]:
        """Yield the ``each`` best records of every similar workload, the most promising first.

        The order does not depend on a record's position in its log.
        """
        key, wanted = workload_key(workload_line(mod)), str(target)
        given = set()
        hits = self._log.best(
            key, parse_target(wanted), "metaschedule", (True, False), len(self) or 1
        )
        counts: dict[str, int] = defaultdict(int)
        dividing = (self._donor(hit, hit.factor, key) for hit in hits)
        for donor in sorted(dividing, key=_by_rule):
            given.add(donor.key)
            counts[donor.key] += 1
            if counts[donor.key] <= each and donor.module is not None:
                yield donor

        name, sizes = _parts(key)
        others = [donor for donor in self._leaders(wanted) if donor.key not in given]
        same = [donor for donor in others if _parts(donor.key)[0] == name]
        for leader in sorted(same, key=lambda d: _by_size(d, sizes, _parts(d.key)[1])):
            yield from self._of_workload(leader, wanted, each, "near")
        operation = main_operation(describe(mod["main"]))
        if operation is not None:
            cousins = [d for d in others if d not in same and self._form(d) == operation[0]]
            for leader in sorted(cousins, key=lambda d: _by_size(d, operation[1], self._sizes(d))):
                yield from self._of_workload(leader, wanted, each, "other tail")

    def translations(self, extents: Extents, target: Target) -> list[tuple[Donor, OldRecord]]:
        """Return the Ansor and AutoTVM records with these extents, fastest first."""
        rule, found = Rule(target), self._old(str(target)).get(extents, [])
        return [entry for entry in found if rule.device_rank(entry[0].target) is not None]

    def lack(self, mod: tvm.IRModule, target: Target) -> str:
        """Explain why a kernel found no donor."""
        name = _parts(workload_key(workload_line(mod)))[0]
        if hits := self._log.best(name, None, "metaschedule", (False, False), 1):
            other = self._log.row(hits[0].row).target
            return f"the nearest record is for another kind of target: {other}"
        workloads = self._log.workloads()
        if any(_parts(w.key)[0] == name for w in workloads if w.format == "metaschedule"):
            return "every record of this computation failed"
        return "no record is of this computation, or of its main operation"

    def _donor(self, hit: Hit, factor: float | None = None, wanted: str | None = None) -> Donor:
        row = self._log.row(hit.row)
        return Donor(
            row.file,
            row.line,
            row.format,
            row.workload,
            row.target,
            row.mean_s,
            self._log.text(hit.row),
            row.module,
            hit.distance,
            factor,
            "same" if row.workload == wanted else "divides",
        )

    def _find_leaders(self, target: str) -> list[Donor]:
        hits = self._log.best(None, parse_target(target), "metaschedule", (False, False), 1)
        leaders = (self._donor(hit) for hit in hits)
        return [donor for donor in leaders if donor.module is not None]

    def _of_workload(self, leader: Donor, target: str, each: int, relation: str) -> list[Donor]:
        hits = self._log.best(
            leader.key, parse_target(target), "metaschedule", (False, False), _KEPT
        )
        donors = (replace(self._donor(hit), relation=relation) for hit in hits)
        return sorted(donors, key=_by_rule)[:each]

    def _operation(self, donor: Donor) -> Any:
        mod = self.module(donor)
        return None if mod is None else main_operation(describe(mod["main"]))

    def _form(self, donor: Donor) -> Any:
        """Return the main operation without its sizes. Workloads with one hash share it."""
        name = _parts(donor.key)[0]
        if name not in self._operations:
            self._operations[name] = (self._operation(donor) or [None])[0]
        return self._operations[name]

    def _sizes(self, donor: Donor) -> list[int]:
        return list((self._operation(donor) or [None, []])[1])

    def _index_old(self, target: str) -> dict[Extents, list[tuple[Donor, OldRecord]]]:
        index: dict[Extents, list[tuple[Donor, OldRecord]]] = defaultdict(list)
        for format in ("ansor", "autotvm"):
            for hit in self._log.best(None, parse_target(target), format, (False, False), 16):
                donor = replace(self._donor(hit), relation="translated")
                if old := read_old_record(donor.text):
                    for extents in old.extents():
                        index[extents].append((donor, old))
        return {
            extents: sorted(own, key=lambda e: _by_rule(e[0])) for extents, own in index.items()
        }


def _parts(key: str) -> tuple[str, list[int]]:
    name, arguments = _core.decode_workload_key(key)
    return json.loads(name), [n for n in json.loads(arguments or "[]") if isinstance(n, int)]


def _by_rule(donor: Donor) -> Any:
    factor, body = donor.factor or 1, donor.text.partition(b",")[2]
    return donor.relation != "same", donor.distance, donor.cost_s * factor, factor, donor.key, body


def _by_size(donor: Donor, wanted: Sequence[int], sizes: Sequence[int]) -> Any:
    apart = math.inf
    if len(wanted) == len(sizes):
        apart = sum(
            abs(math.log(max(a, 1) / max(b, 1))) for a, b in zip(wanted, sizes, strict=True)
        )
    return donor.distance, apart, donor.key
