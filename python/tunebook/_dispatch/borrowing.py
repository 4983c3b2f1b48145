"""Turns a library's records into candidates for one kernel."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._dispatch import transfer
from tunebook._dispatch.donors import Donor, Library
from tunebook._errors import TunebookError
from tunebook._records.old_tiles import Extents
from tunebook._schedules import backends
from tunebook._schedules.backends import Point, Sketch, Traced
from tunebook._schedules.cpu.tiles import Tiles
from tunebook._tvm.targets import is_cpu

# Records of one workload to try before going on to the next.
_EACH = 3
# Donors that are tried before a kernel takes its default.
_MOST_DONORS = 24


@dataclass(frozen=True)
class Loan:
    donor: Donor
    sketch: Sketch
    point: Point

    def __str__(self) -> str:
        donor = self.donor
        if donor.relation == "translated":
            tool = "an Ansor" if donor.format == "ansor" else "an AutoTVM"
            return f"tiles translated from {tool} record, {donor.file}:{donor.line}"
        how = {
            "same": "the same sizes",
            "divides": f"factor {donor.factor or 1:g}",
            "near": "the nearest sizes",
            "other tail": "the same main operation",
        }
        return f"from {donor.shapes} on {donor.device} ({how[donor.relation]})"


class Borrower:
    def __init__(
        self,
        mod: tvm.IRModule,
        target: Target,
        own: list[Sketch] | None = None,
        stock: Callable[[], list[Sketch]] | None = None,
    ) -> None:
        self._mod, self._target = mod, target
        if own is None:
            own = backends.decodable(mod, target)
        self._own = own
        self._stock = stock or functools.cache(lambda: backends.stock_sketches(mod, target))
        self._tiles = [sketch for sketch in own if isinstance(sketch, Tiles)]
        #: Why the first donor gave nothing.
        self.refusal = ""

    def schedule(self, library: Library) -> tuple[Loan, Schedule] | None:
        """Return the first loan that applies."""
        kinds = self.loans, self.translations
        for loan in (loan for kind in kinds for loan in kind(library, is_measured=False)):
            try:
                return loan, loan.sketch.apply(self._mod, self._target, loan.point)
            except (RuntimeError, ValueError, TunebookError):
                self._refuse(loan.donor, "does not apply to it")
        return None

    def loans(self, library: Library, *, is_measured: bool) -> Iterator[Loan]:
        """Yield candidates, the likeliest first. Those that will not be measured take no risk."""
        donors = library.donors(self._mod, self._target, _EACH)
        for _, donor in zip(range(_MOST_DONORS), donors, strict=False):
            decoder = library.decoder(donor)
            decoded = decoder and decoder.decode(donor.trace)
            if not decoder or not decoded:
                self._refuse(donor, "cannot be read")
                continue
            fitted = self.fit(*decoded, decoder.sketches, is_measured=is_measured)
            if is_measured and donor.relation == "same" and isinstance(decoded[0], Traced):
                fitted = [*fitted, *self._fit_stock(*decoded)][:2]
            yield from (Loan(donor, *entry) for entry in fitted)
            if not fitted:
                self._refuse(donor, "has no tiles that would beat the default")

    def translations(self, library: Library, *, is_measured: bool) -> Iterator[Loan]:
        for extents in self.extents():
            for donor, old in library.translations(extents, self._target):
                if point := transfer.translate(old.tiling, self._tiles[0], is_measured=is_measured):
                    yield Loan(donor, self._tiles[0], point)

    @property
    def tiles(self) -> Tiles | None:
        return self._tiles[0] if self._tiles else None

    def extents(self) -> list[Extents]:
        """Return what an old record of this kernel may have. Packing rounds the columns up."""
        if not self._tiles or len(self._tiles[0].shape.anchor.reads) != 2:
            return []
        shape = self._tiles[0].shape
        shared, rows, columns, sums = transfer.extents(shape)
        is_packed = len(shape.anchor.reads[1].plain) > len(shape.anchor.reads[1].strides)
        spare = shape.lanes if is_packed else 1
        return [(shared, rows, columns - cut, sums) for cut in range(spare)]

    def fit(
        self, donor: Sketch, point: Point, its_own: list[Sketch], *, is_measured: bool
    ) -> list[tuple[Sketch, Point]]:
        """Fit a point of a donor's sketch. ``its_own`` are our sketches for the donor's kernel."""
        if not isinstance(donor, Traced):
            # A sketch that is far behind for this kernel is no use, whatever it did for the donor.
            fitted = ((own, transfer.fit(donor, point, own)) for own in self._tiles or self._own)
            return [
                (own, found) for own, found in fitted if found and self._contends(own, is_measured)
            ]
        if not is_cpu(self._target) or (is_measured and not self._tiles):
            return self._fit_stock(donor, point)
        # On a CPU our sketch runs stock's tiles faster than stock's does, and at any size.
        theirs = next((sketch for sketch in its_own if isinstance(sketch, Tiles)), None)
        if theirs is None or not self._tiles or theirs.family != self._tiles[0].family:
            return []
        tiling = transfer.tiling_of(donor, point, theirs.shape)
        found = tiling and transfer.translate(tiling, self._tiles[0], is_measured=is_measured)
        return [(self._tiles[0], found)] if found else []

    def _contends(self, sketch: Sketch, is_measured: bool) -> bool:
        return (
            is_measured
            or not isinstance(sketch, Tiles)
            or sketch.cycles < 1.5 * self._tiles[0].cycles
        )

    def _fit_stock(self, donor: Sketch, point: Point) -> list[tuple[Sketch, Point]]:
        alike = sorted(self._stock(), key=lambda sketch: sketch.name != donor.name)
        fitted = ((sketch, transfer.carry(donor, point, sketch)) for sketch in alike)
        return [(sketch, found) for sketch, found in fitted if found and sketch.allowed(found)][:2]

    def _refuse(self, donor: Donor, why: str) -> None:
        self.refusal = self.refusal or f"the nearest record, for {donor.shapes}, {why}"
