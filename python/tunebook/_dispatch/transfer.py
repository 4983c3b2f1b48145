"""Turns the records of other kernels, devices and tools into schedules for one kernel."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._dispatch.donors import Donor, Donors
from tunebook._errors import TunebookError
from tunebook._records.old_tiles import Extents
from tunebook._schedules.backends import Point, Sketch, backend_of
from tunebook._tvm.messages import reason

# Records of one workload to try before going on to the next.
_EACH = 3
# Donors that are tried before a kernel takes its default.
_MOST_DONORS = 24
# Do not borrow, unmeasured, into a sketch whose estimated cycles are this multiple of the best's.
_FAR_BEHIND = 1.5

#: Points for a kernel's sketches or, if there are none, what is wrong with the donor.
_Fitted = list[tuple[Sketch, Point]] | str

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loan:
    """A donor's decisions, as a point of one of the borrowing kernel's sketches."""

    donor: Donor
    sketch: Sketch
    point: Point
    #: Whether the donor did no better than its default, and so this is the borrower's own default.
    is_default: bool = False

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
        text = f"from {donor.shapes} on {donor.device} ({how[donor.relation]})"
        return f"{text}: its default was not beaten, so ours stays" if self.is_default else text


class Borrower:
    """Fits donors to one kernel. Pass ``own`` and ``stock`` to reuse sketches that exist."""

    def __init__(
        self,
        mod: tvm.IRModule,
        target: Target,
        own: list[Sketch] | None = None,
        stock: Callable[[], list[Sketch]] | None = None,
    ) -> None:
        self._mod, self._target, self._backend = mod, target, backend_of(target)
        self._own = self._backend.decodable(mod) if own is None else own
        self._stock = stock or functools.cache(lambda: self._backend.stock_sketches(mod))
        #: The kernel's best sketch with a register tile.
        self.tiles = _first_with_tiles(self._own)
        #: Why the first rejected donor was rejected.
        self.refusal = ""

    def schedule(self, donors: Donors) -> tuple[Loan, Schedule] | None:
        """Return the first loan that applies."""
        loans = self.loans(donors, is_measured=False)
        for loan in itertools.chain(loans, self.translations(donors, is_measured=False)):
            try:
                return loan, loan.sketch.apply(self._mod, self._target, loan.point)
            except (RuntimeError, ValueError, TunebookError) as error:
                self._refuse(loan.donor, f"gives a schedule that does not apply: {reason(error)}")
        return None

    def loans(self, donors: Donors, *, is_measured: bool) -> Iterator[Loan]:
        """Yield candidates, the most promising first. Unless ``is_measured``, only safe ones."""
        for donor in itertools.islice(donors.donors(self._mod, self._target, _EACH), _MOST_DONORS):
            if not is_measured and self._backend.runs_on_host and donors.is_tie(donor):
                # The donor's default suits only its own sizes, so use this kernel's default.
                usual = self._backend.sketches(self._mod)[0]
                yield Loan(donor, usual, usual.guesses()[0], is_default=True)
                continue
            fitted = self._fit_record(donor, donors, is_measured)
            if isinstance(fitted, str):
                self._refuse(donor, fitted)
            else:
                yield from (Loan(donor, sketch, point) for sketch, point in fitted)

    def translations(self, donors: Donors, *, is_measured: bool) -> Iterator[Loan]:
        """Yield candidates from the Ansor and AutoTVM records with this kernel's extents."""
        if self.tiles is None:
            return
        for extents in self.extents():
            for donor, old in donors.translations(extents, self._target):
                if point := self.tiles.translate(old.tiling, is_measured=is_measured):
                    yield Loan(donor, self.tiles, point)
                else:
                    self._refuse(donor, "has no tiles that would beat the default")

    def extents(self) -> list[Extents]:
        """Return the loop extents that an Ansor or AutoTVM record of this kernel may have."""
        return self.tiles.old_extents() if self.tiles else []

    def fit(
        self, donor: Sketch, point: Point, its_own: list[Sketch], *, is_measured: bool
    ) -> list[tuple[Sketch, Point]]:
        """Fit a point of a donor's sketch. ``its_own`` are our sketches for the donor's kernel."""
        return _points(self._fit(donor, point, its_own, is_measured))

    def _fit_record(self, donor: Donor, donors: Donors, is_measured: bool) -> _Fitted:
        decoder = donors.decoder(donor)
        if decoder is None:
            part = "workload" if donors.module(donor) is None else "target"
            return f"has a {part} that this TVM cannot read"
        decoded = decoder.decode_or_explain(donor.trace)
        if isinstance(decoded, str):
            return decoded
        sketch, point = decoded
        if is_measured and donor.relation == "same" and sketch.is_stock:
            # Try its tiles in our sketch, and its decisions in the sketch that they were made for.
            ours = self.fit(sketch, point, decoder.sketches, is_measured=True)
            stocks = self._into_stock(sketch, point)
            return stocks if isinstance(stocks, str) and not ours else [*ours, *_points(stocks)][:2]
        return self._fit(sketch, point, decoder.sketches, is_measured)

    def _fit(
        self, donor: Sketch, point: Point, its_own: list[Sketch], is_measured: bool
    ) -> _Fitted:
        if not donor.is_stock:
            return self._into_own(donor, point, is_measured)
        if not self._backend.runs_on_host or (is_measured and self.tiles is None):
            return self._into_stock(donor, point)
        # On a CPU, our sketch runs stock TVM's tile sizes faster, and fits them to any size.
        return self._into_tiles(donor, point, _first_with_tiles(its_own), is_measured)

    def _into_own(self, donor: Sketch, point: Point, is_measured: bool) -> _Fitted:
        sketch = next((s for s in self._own if s.name == donor.name), None)
        if sketch is None and self.tiles is not None and donor.serves_any_size and "rows" in point:
            found = self.tiles.with_tile(point)
            return [(self.tiles, found)] if found else "has no tiles that would beat the default"
        if sketch is None or sketch.family != donor.family:
            return (
                f"is of the sketch {donor.name} ({donor.family}), which this kernel does not have"
            )
        is_later = self.tiles is not None and self._own.index(sketch) > self._own.index(self.tiles)
        if self.tiles is not None and is_later and not sketch.serves_any_size:
            is_slow = sketch.cycles >= _FAR_BEHIND * self.tiles.cycles
            if not sketch.has_tiles or (is_slow and not is_measured):
                return (
                    f"is of the sketch {donor.name}, and {self.tiles.name} suits this kernel better"
                )
        fitted = sketch.fit(donor, point)
        return [(sketch, fitted)] if fitted else "has no tiles that would beat the default"

    def _into_tiles(
        self, donor: Sketch, point: Point, theirs: Sketch | None, is_measured: bool
    ) -> _Fitted:
        if self.tiles is None:
            return "is another tool's, which can lend only tile sizes, and this kernel has no tiles"
        if theirs is None or theirs.family != self.tiles.family:
            return "is another tool's, for a kernel that is tiled in another way"
        tiling = theirs.tiling_of(donor, point)
        if tiling is None:
            return "is another tool's, and its trace does not tile the main operation"
        found = self.tiles.translate(tiling, is_measured=is_measured)
        return [(self.tiles, found)] if found else "has no tiles that would beat the default"

    def _into_stock(self, donor: Sketch, point: Point) -> _Fitted:
        alike = sorted(self._stock(), key=lambda sketch: sketch.name != donor.name)
        carried = [(sketch, found) for sketch in alike if (found := sketch.carry(donor, point))]
        if not carried:
            return "has decisions that match none of stock's sketches for this kernel"
        allowed = [(sketch, found) for sketch, found in carried if sketch.allowed(found)]
        return allowed[:2] or "has tiles that are outside a block's limits at these sizes"

    def _refuse(self, donor: Donor, why: str) -> None:
        _log.debug("%s:%d lends nothing: it %s", donor.file, donor.line, why)
        which = f"for {donor.shapes}" if donor.shapes else f"{donor.file}:{donor.line}"
        self.refusal = self.refusal or f"the nearest record, {which}, {why}"


def _first_with_tiles(sketches: list[Sketch]) -> Sketch | None:
    return next((sketch for sketch in sketches if sketch.has_tiles), None)


def _points(fitted: _Fitted) -> list[tuple[Sketch, Point]]:
    return [] if isinstance(fitted, str) else fitted
