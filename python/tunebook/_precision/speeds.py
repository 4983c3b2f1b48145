"""How long each layer takes in each format: raced where time allows, and else estimated."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

from tunebook._compiler.frontend.model import Model
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._kernels.choices import Asked, Question, Site
from tunebook._kernels.layers import FLOAT32, INT8_WEIGHTS, INT16
from tunebook._measure.cutouts import CutoutBuilder, cutout_of
from tunebook._tuning.options import fastest_options
from tunebook._tuning.settings import Settings

# A site that is under way may go on for this long after the end.
_OVERRUN_S = 5.0

_progress = logging.getLogger("tunebook.progress")


class Speeds:
    def __init__(self, layers: Sequence[Asked], stored: GraphChoices) -> None:
        self._layers, self._stored = layers, stored
        self._questions = {each.question.site: each.question for each in layers}
        known = ((site, stored.exact(site)) for site in self._questions)
        self._seconds = {site: own.seconds for site, own in known if own and FLOAT32 in own.seconds}

    def race(
        self, model: Model, builder: CutoutBuilder, settings: Settings, end: float
    ) -> list[tuple[Question, str, dict[str, float]]]:
        """Race the formats of one site after another, the heaviest first. Return what is new."""
        work, first = defaultdict[Site, float](float), dict[Site, Asked]()
        for each in self._layers:
            if not each.question.takes_steps and each.question.site not in self._seconds:
                work[each.question.site] += each.question.costs[FLOAT32]
                first.setdefault(each.question.site, each)
        raced = []
        for number, site in enumerate(sorted(work, key=lambda site: -work[site]), 1):
            if time.monotonic() > end:
                break
            _progress.info("timing the formats of layer shape %d of %d", number, len(work))
            asked = replace(first[site], question=_contenders(first[site].question))
            if cutout := cutout_of(model, [asked], self._stored):
                (best,), seconds = fastest_options(cutout, builder, settings, end + _OVERRUN_S)
                if seconds:
                    self._seconds[site] = {name: s for (name,), s in seconds.items()}
                    raced.append((asked.question, best, self._seconds[site]))
        return raced

    def by_layer(self) -> dict[str, dict[str, float]]:
        """Return each layer's time in each format: in seconds, if any site has been raced."""
        rates = defaultdict[str, list[float]](list)
        for site, seconds in self._seconds.items():
            costs = self._questions[site].costs
            rates[""].append(seconds[FLOAT32] / costs[FLOAT32])
            for name in seconds.keys() & costs.keys():
                rates[name].append(seconds[name] / costs[name] / rates[""][-1])
        rate = defaultdict(lambda: 1.0, {name: geometric_mean(own) for name, own in rates.items()})
        layers: dict[str, dict[str, float]] = {}
        for question in (each.question for each in self._layers):
            measured = self._seconds.get(question.site, {})
            unit = measured[FLOAT32] / question.costs[FLOAT32] if measured else rate[""]
            costs = _contenders(question).costs
            own = {name: measured.get(name, costs[name] * unit * rate[name]) for name in costs}
            # Layers that share a name take one format.
            others = layers.get(question.layer, dict.fromkeys(own, 0.0))
            layers[question.layer] = {n: own[n] + others[n] for n in own if n in others}
        return layers

    @property
    def are_measured(self) -> bool:
        return bool(self._seconds)


def _contenders(question: Question) -> Question:
    """Narrow weights alone save nothing where a layer does not wait for its weights."""
    costs = dict(question.costs)
    if INT8_WEIGHTS in costs and costs[INT8_WEIGHTS] >= costs.get(INT16, costs[FLOAT32]):
        del costs[INT8_WEIGHTS]
    return replace(question, costs=costs)
