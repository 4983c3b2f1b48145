"""Finds the fastest plan whose error holds, with a margin, on inputs that did not shape it.

Layers' squared errors add up. So layers are narrowed in the order of the time that each saves over
the squared error that it adds, and the search is for how many of them to take.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tunebook._compiler.prepared import Prepared, prepare_again
from tunebook._compiler.probe import prepare_probe
from tunebook._errors import TunebookError
from tunebook._kernels.choices import Answers
from tunebook._kernels.layers import FLOAT32, SAFE_FORMATS
from tunebook._precision.bench import Bench
from tunebook._precision.jury import Verdict
from tunebook._precision.plan import Formats, Plan, layers_of
from tunebook._precision.probing import Probe
from tunebook._units import percent

# Whole numbers may show no error for a single layer. Such layers go by their time alone.
_NO_ERROR = 1e-16
# The search goes on past a layer that breaks the budget, but only a few times, since each time the
# plan is fitted a little to the samples that judge it.
_ATTEMPTS = 3

_log, _progress = logging.getLogger(__name__), logging.getLogger("tunebook.progress")


@dataclass
class Search:
    prepared: Prepared
    others: Answers
    bench: Bench
    max_error: float
    #: Each layer's time in each format.
    times: Mapping[str, Mapping[str, float]]
    #: How long measuring each layer's error may take.
    probing_s: float
    #: Each plan that was measured, and its error.
    tried: list[tuple[Formats, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def time_of(self, formats: Formats) -> float:
        """Return the time of all the layers."""
        return sum(own[formats.get(layer, FLOAT32)] for layer, own in self.times.items())

    def holds(self, formats: Formats, verdict: Verdict) -> bool:
        _log.debug(
            "%d narrow layers take %.3g of float32's time, with an error of %s, or %s at most",
            *(len(formats), self.time_of(formats) / self.time_of({}), *map(percent, verdict)),
        )
        self.tried.append((formats, verdict.error))
        return verdict.bound <= self.max_error

    def candidates(self, safe: Formats, fastest: Formats) -> Iterator[Formats]:
        """Yield ever wider plans. Each is still to be built and judged."""
        if fastest != safe:
            yield from self._between(safe, fastest)
        if safe:
            yield safe
            yield from self._between({}, safe)

    def prepare(self, formats: Formats) -> Prepared:
        return prepare_again(self.prepared, Plan(formats, self.others))

    def _between(self, wide: Formats, narrow: Formats) -> Iterator[Formats]:
        try:
            order, count = self._most_layers(wide, narrow)
        except TunebookError as error:
            self.warnings.append(f"the errors of single layers cannot be measured: {error}")
            order, count = list(narrow), 0
        # A real library fuses other kernels than the probe, so its error may be a little larger.
        for taken in dict.fromkeys((count, count * 7 // 8, count // 2)):
            if taken:
                yield wide | {layer: narrow[layer] for layer in order[:taken]}

    def _most_layers(self, wide: Formats, narrow: Formats) -> tuple[list[str], int]:
        """Return the layers in which two plans differ, in order, and how many may be narrow."""
        order = [layer for layer in narrow if narrow[layer] != wide.get(layer)]
        asked = [each for each in layers_of(self.prepared) if each.question.layer in order]
        jury, plans = self.bench.jury, (Plan(formats, self.others) for formats in (wide, narrow))
        _progress.info("building a library that measures each layer's error")
        with self.bench.loaded(prepare_probe(self.prepared, asked, *plans)) as library:
            probe = Probe(library, tuple(order))

            def holds(count: int) -> bool:
                _progress.info("judging a plan that narrows %d of %d layers", count, len(order))
                formats = wide | {layer: narrow[layer] for layer in order[:count]}
                return self.holds(
                    formats, jury.verdict(probe.engine(order[:count]), is_safe(formats))
                )

            if holds(len(order)):
                return order, len(order)
            if not wide and not holds(0):
                return order, 0
            errors = probe.squared_errors(jury.ranking, self.probing_s)
            has_floats = any(own.values.dtype.kind == "f" for own in jury.ranking[0].expected)
            if has_floats and not all(errors.values()):
                # A layer that leaves floats exactly as they were reaches them through a rounding or
                # a choice, such as a sound's duration. That may flip on other inputs.
                order = [layer for layer in order if errors[layer]]
                if not order or holds(len(order)):
                    return order, len(order)

            def cost(layer: str) -> float:
                times = self.times[layer]
                saved = times[wide.get(layer, FLOAT32)] - times[narrow[layer]]
                return (errors[layer] + _NO_ERROR) / saved if saved > 0 else math.inf

            order, good = sorted(order, key=cost), 0
            end = time.monotonic() + self.probing_s
            for _ in range(_ATTEMPTS):
                bad = len(order)
                while bad - good > 1:
                    middle = (good + bad) // 2
                    good, bad = (middle, bad) if holds(middle) else (good, middle)
                # The next layer may do far more harm than it did on the samples that ranked it.
                del order[good]
                if time.monotonic() > end or good == len(order) or not holds(good + 1):
                    break
                if (good := good + 1) == len(order) or holds(len(order)):
                    return order, len(order)
            return order, good


def is_safe(formats: Formats) -> bool:
    return all(name in SAFE_FORMATS for name in formats.values())
