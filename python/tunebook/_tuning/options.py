"""Finds the fastest graph choices for a part of a model, with each question as a tuner's knob."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from tunebook._kernels.choices import Question
from tunebook._measure.cutouts import Cutout, CutoutBuilder, Options
from tunebook._measure.jobs import MakeReference, Race, value_of
from tunebook._tuning.settings import Settings
from tunebook.search._significance import clearly_beats, paired_ratio

# An option whose estimated cost is over this many times the default's is not worth building.
_HOPELESS = 1.3
# A challenger's times are multiplied by this, since a small lead may vanish once the kernels are
# tuned. With the margin of `clearly_beats`, it must be 4% faster to win.
_HANDICAP = 1.03
# A site is measured only once, so no challenger is dropped for one disturbed sample.
_SAMPLES = 12


def promising(question: Question) -> list[str]:
    """Return the options that are worth building, the cheapest first."""
    costs, limit = question.costs, _HOPELESS * question.costs[question.default]
    return sorted((option for option in costs if costs[option] <= limit), key=costs.__getitem__)


def fastest_options(
    cutout: Cutout, builder: CutoutBuilder, settings: Settings, deadline: float
) -> tuple[Options, dict[Options, float]]:
    """Race each point against the best so far. Return the winner, and each point's seconds."""
    measurer, best = builder.measurer, tuple(map(cutout.answers, cutout.questions))
    pairs = zip(cutout.questions, best, strict=True)
    knobs = {str(q.site): list(dict.fromkeys([*promising(q), option])) for q, option in pairs}
    current, cheapest = dict(zip(knobs, best, strict=True)), {k: v[0] for k, v in knobs.items()}
    tuner = settings.create_tuner(knobs, settings.seed, start=[current, cheapest])
    subject = builder.subject(cutout)
    timing = replace(measurer.timing, repeat=_SAMPLES, drops_losers=False)
    # Number formats change the outputs, so skip the check. Their error is measured on the model.
    is_checked = not any(question.layer for question in cutout.questions)
    # Costs are multiples of the first point's time, `unit_s`, so that the machine's drift cancels.
    incumbent, costs, unit_s = None, {best: 1.0}, 0.0
    while time.monotonic() < deadline and (points := tuner.ask(measurer.capacity)):
        batch = [tuple(point.values()) for point in points]
        for options, calls in zip(batch, builder.build(cutout, batch, deadline), strict=True):
            with builder.warning_of_failure(cutout, options, deadline):
                if calls and incumbent:
                    race = Race(subject, (calls, incumbent), timing, is_challenge=is_checked)
                    own, rival = value_of(measurer.race(race, deadline).result())
                    costs[options] = costs[best] * paired_ratio(own, rival)
                    unit_s = median(rival) / costs[best]
                    if clearly_beats([_HANDICAP * sample for sample in own], rival):
                        best, incumbent = options, calls
                elif calls:
                    making = measurer.make_reference(MakeReference(subject, calls), deadline)
                    value_of(making.result())
                    incumbent = calls
            if incumbent is None:
                return best, {}  # nothing could be checked, or compared
        tuner.tell(points, list(map(costs.get, batch)))
    Path(subject.reference).unlink(missing_ok=True)
    return best, {options: cost * unit_s for options, cost in costs.items() if unit_s}
