"""Settles one model's plan for ``compile`` or ``tune``: a stored one, or else a new one."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook import _scratch
from tunebook._check.inputs import Inputs
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.prepared import Prepared, prepare_again
from tunebook._compiler.probe import identity
from tunebook._compiler.signature import nodes_of
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._errors import TunebookError
from tunebook._kernels.layers import FLOAT32, FORMATS, INT8, INT8_WEIGHTS, SAFE_FORMATS
from tunebook._measure.cutouts import CutoutBuilder
from tunebook._precision.bench import Bench, Build, Library
from tunebook._precision.jury import ENOUGH_SAMPLES, FEWEST_SAMPLES, distinct
from tunebook._precision.plan import (
    Formats,
    Plan,
    choices_of,
    fastest,
    layers_of,
    shares_of,
    takes_steps,
)
from tunebook._precision.search import Search, is_safe
from tunebook._precision.speeds import Speeds
from tunebook._records.plans import StoredPlan
from tunebook._runtime.signature import Precision
from tunebook._tuning.settings import Settings
from tunebook._tvm import machine, targets
from tunebook._units import counted, percent

# A plan is raced against the float32 library if a build takes no longer than this.
_QUICK_BUILD_S = 8.0
# A plan counts as slower than float32 beyond this factor, which is above the noise of a race.
_SLOWER = 1.02

_progress = logging.getLogger("tunebook.progress")


@dataclass(frozen=True)
class Settled:
    plan: Plan
    precision: Precision
    #: The plan's library, if it was built on the way.
    library: Library | None = None
    #: The plan as a database keeps it, if it is new and was timed.
    record: StoredPlan | None = None
    warnings: Sequence[str] = ()


class Planner:
    """``prepared`` must have kept its questions."""

    def __init__(
        self, prepared: Prepared, stored: GraphChoices, max_error: float, samples: Sequence[Inputs]
    ) -> None:
        self._prepared, self._stored, self._max_error = prepared, stored, max_error
        self._samples, self._layers = distinct(samples), layers_of(prepared)
        self._speeds = Speeds(self._layers, stored)
        self._known, self.takes_steps = self._stored_plan(), takes_steps(prepared)

    @property
    def is_open(self) -> bool:
        """Whether a new plan is to be made."""
        return self._known is None and not self._obstacle()

    @property
    def may_use_8_bits(self) -> bool:
        return len(self._samples) >= FEWEST_SAMPLES

    def race_formats(
        self, builder: CutoutBuilder, settings: Settings, limit_s: float, *, stores: bool = False
    ) -> None:
        end = time.monotonic() + limit_s
        for raced in self._speeds.race(self._prepared.models[0], builder, settings, end):
            if stores:
                self._stored.store(*raced)

    def boldest(self) -> Plan:
        """Return the plan that is fastest, whatever its error."""
        if not self.may_use_8_bits:
            return Plan(self._fastest(SAFE_FORMATS), self._stored)
        allowed = [INT8_WEIGHTS, INT8] if self.takes_steps else FORMATS
        return Plan(self._fastest(allowed), self._stored)

    def settle(self, build: Build, probing_s: float, *, is_timed: bool) -> Settled:
        """With ``is_timed``, the whole model is timed, and against float32 if that is quick."""
        if self._known and (not self._samples or self._obstacle()):
            return self._repeated(self._known)
        if obstacle := self._obstacle():
            return self._float32(obstacle)
        with _scratch.Folder() as folder:
            bench = Bench(self._prepared, self._stored, self._samples, build, Path(folder))
            try:
                bench.jury  # noqa: B018 (running the reference may fail)
            except TunebookError as error:
                advice = "" if self._samples else ". Give real samples with --inputs"
                return self._float32(f"its error cannot be measured: {error}{advice}")
            if self._known and (confirmed := self._confirmed(self._known, bench)):
                return confirmed
            times = self._speeds.by_layer()
            search = Search(self._prepared, self._stored, bench, self._max_error, times, probing_s)
            if self._known:
                search.warnings.append("the stored plan is too inexact on these samples")
            return replace(self._searched(search, is_timed), warnings=search.warnings)

    def _obstacle(self) -> str:
        target = self._prepared.target
        if not self._layers:
            if not self._prepared.rewrite:
                return "--no-rewrite keeps the graph as it is"
            return "no layer of this model can take fewer bits on this target"
        try:
            machine.require_runs_here(target)
        except TunebookError:
            return "its error cannot be measured, as this machine does not run the target's code"
        return ""

    def _stored_plan(self) -> StoredPlan | None:
        """Return the latest plan for this budget. One that was made on real samples comes first."""
        fitting = [
            plan
            for plan in reversed(_plans_of(self._prepared, self._stored))
            if math.isclose(plan.max_error, self._max_error)
            and (plan.tried_8_bits or not self.may_use_8_bits)
        ]
        return max(fitting, key=lambda plan: bool(plan.tried_8_bits), default=None)

    def _repeated(self, known: StoredPlan) -> Settled:
        note = "The plan and its error are those that tune stored."
        facts = known.error, known.reference, known.samples, known.shares, note
        plan = Plan(known.formats, self._stored, known.choices)
        return Settled(plan, Precision(self._max_error, *facts))

    def _confirmed(self, known: StoredPlan, bench: Bench) -> Settled | None:
        """The plan had its margin when it was made, so on further samples it only has to hold."""
        settled = self._repeated(known)
        with bench.loaded(prepare_again(self._prepared, settled.plan)) as library:
            error = bench.jury.verdict(library, is_safe(known.formats)).error
        if error > self._max_error:
            return None
        facts = error, bench.jury.reference, len(bench.jury.cases), known.shares
        precision = Precision(self._max_error, *facts, "The plan is the one that tune stored.")
        return Settled(settled.plan, precision, library)

    def _float32(self, cause: str) -> Settled:
        note = f"Every layer keeps float32: {cause}."
        return Settled(Plan({}, self._stored), Precision(self._max_error, note=note))

    def _fastest(self, allowed: Sequence[str]) -> Formats:
        best = ((layer, fastest(own, allowed)) for layer, own in self._speeds.by_layer().items())
        return {layer: name for layer, name in best if name != FLOAT32}

    def _searched(self, search: Search, is_timed: bool) -> Settled:
        bench, boldest = search.bench, self.boldest().formats
        cause = f"nothing narrower is sure to stay within {percent(self._max_error)}"
        if not boldest:
            cause = "no narrower format is faster on this processor"
        # A step gains only from narrow weights, so they get all of the budget.
        safe = {} if self.takes_steps and self.may_use_8_bits else self._fastest(SAFE_FORMATS)
        for formats in search.candidates(safe, boldest):
            _progress.info("building a plan with %s", counted(len(formats), "narrow layer"))
            with bench.loaded(search.prepare(formats)) as library:
                if not search.holds(formats, bench.jury.verdict(library, is_safe(formats))):
                    continue
                if not (is_timed and self._is_slower(library, bench)):
                    return self._result(search, library, self._note(formats, boldest), is_timed)
            cause = "narrower formats make this model no faster"
            break
        with bench.loaded(bench.float32()) as library:
            search.holds({}, verdict := bench.jury.verdict(library, is_safe=True))
            if verdict.error > self._max_error:
                cause = f"even so, rounding sets it further from {bench.jury.reference} than that"
            return self._result(search, library, self._float32(cause).precision.note, is_timed)

    def _is_slower(self, library: Library, bench: Bench) -> bool:
        if library.build_s > _QUICK_BUILD_S or self.takes_steps:
            return False
        _progress.info("racing the plan against float32")
        with bench.loaded(bench.float32(), beside=library) as rival:
            own_s, rival_s = bench.seconds([library, rival])
        return own_s > _SLOWER * rival_s

    def _note(self, formats: Formats, boldest: Formats) -> str:
        sentences = []
        if wide := sum(formats.get(layer) != name for layer, name in boldest.items()):
            sentences += [f"To hold the budget, {wide} of {len(boldest)} layers had to stay wider."]
        if not self._samples:
            sentences += ["With real samples in --inputs, 8 bits are tried too."]
        return " ".join(sentences)

    def _shortage(self) -> str:
        if not 0 < (count := len(self._samples)) < ENOUGH_SAMPLES:
            return ""
        effect = "the margin is wide" if self.may_use_8_bits else "8 bits are not tried"
        return f"There are too few samples ({count} distinct), so {effect}; give {ENOUGH_SAMPLES}."

    def _result(self, search: Search, library: Library, note: str, is_timed: bool) -> Settled:
        jury, (formats, error) = search.bench.jury, search.tried[-1]
        samples, shares = 0 if jury.is_made_up else len(jury.cases), shares_of(library.prepared)
        plan = Plan(formats, self._stored, choices_of(library.prepared))
        note = f"{note} {self._shortage()}".strip()
        known = error if math.isfinite(error) else None
        precision = Precision(self._max_error, known, jury.reference, samples, shares, note)
        if not is_timed or known is None:
            return Settled(plan, precision, library)
        return Settled(plan, precision, library, self._record(search, library, plan, precision))

    def _record(self, search: Search, library: Library, plan: Plan, found: Precision) -> StoredPlan:
        """The other plans' times are this one's, plus the differences of their layers' times."""
        (whole_s,), own = search.bench.seconds([library]), search.time_of(plan.formats)
        unit = min(1.0, whole_s / own) if self._speeds.are_measured else whole_s / own
        errors: dict[Any, float] = {frozenset(): 0.0}  # float32 is there to compare with
        for formats, error in search.tried:
            errors.pop(key := frozenset(formats.items()), None)
            errors[key] = error
        tried = [
            [error, whole_s + unit * (search.time_of(dict(formats)) - own)]
            for formats, error in errors.items()
            if math.isfinite(error)
        ]
        model = self._prepared.models[0]
        wide = {
            node: plan.formats.get(layer, FLOAT32)
            for layer, name in self.boldest().formats.items()
            if plan.formats.get(layer) != name
            for node in nodes_of(model, [layer]) or [layer]
        }
        return StoredPlan(
            targets.as_json(self._prepared.target),
            identity(self._prepared, self._layers),
            _name_of(model),
            self._max_error,
            search.tried[-1][1],
            found.reference,
            found.samples,
            self.may_use_8_bits,
            plan.formats,
            dict(plan.choices),
            found.shares,
            tried,
            wide,
        )


def stored_budgets(prepared: Prepared, stored: GraphChoices) -> list[float]:
    """Return each ``max_error`` for which a database has a narrow plan of this model."""
    return sorted({plan.max_error for plan in _plans_of(prepared, stored) if plan.formats})


def _plans_of(prepared: Prepared, stored: GraphChoices) -> list[StoredPlan]:
    if not (stored.plans and (layers := layers_of(prepared))):
        return []
    model, names = identity(prepared, layers), {each.question.layer for each in layers}
    return [plan for plan in stored.plans if plan.model == model and names >= plan.formats.keys()]


def _name_of(model: Model) -> str:
    is_file = model.origin and model.origin.program is None and isinstance(model.origin.onnx, Path)
    return model.origin.onnx.name if model.origin and is_file else model.name
