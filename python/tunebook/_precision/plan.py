"""A plan, as the answers that a model is prepared with."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tunebook._compiler.prepared import Prepared
from tunebook._kernels.choices import Answers, Asked, Question
from tunebook._kernels.layers import FLOAT32, FORMATS, SAFE_FORMATS

#: The format of each layer that does not keep float32.
Formats = dict[str, str]

# A narrower format must save this share of a layer's time, or it is not worth its error.
_LEAST_GAIN = 0.05
# A model is expected to gain much from 16 bits if it has this much work, and gains this factor.
_MUCH_WORK, _MUCH_GAIN = 1e8, 1.15


@dataclass(frozen=True)
class Plan:
    formats: Formats
    #: Answers every question that the plan does not.
    others: Answers
    #: By site, the further choices about narrow layers with which the error was measured.
    choices: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, question: Question) -> str:
        if question.layer:
            option = self.formats.get(question.layer, FLOAT32)
            return option if option in question.costs else FLOAT32
        option = self.choices.get(str(question.site), "")
        return option if option in question.costs else self.others(question)


def fastest(times: Mapping[str, float], allowed: Sequence[str] = FORMATS) -> str:
    best = FLOAT32
    for name in allowed:
        if name in times and times[name] < (1 - _LEAST_GAIN) * times[best]:
            best = name
    return best


def by_estimate(others: Answers) -> Answers:
    """Return the answers that give each layer the safe format that is expected to be fastest."""
    return lambda asked: fastest(asked.costs, SAFE_FORMATS) if asked.layer else others(asked)


def layers_of(prepared: Prepared) -> list[Asked]:
    return [each for own in prepared.asked for each in own if each.question.layer]


def takes_steps(prepared: Prepared) -> bool:
    return any(each.question.takes_steps for each in layers_of(prepared))


def choices_of(prepared: Prepared) -> dict[str, str]:
    """Return the choices that the layers' formats brought with them."""
    passes = {each.pass_name for each in layers_of(prepared)}
    asked = (each for each in prepared.asked[0] if each.pass_name in passes)
    return {
        str(each.question.site): each.answer
        for each in asked
        if each.question.variables and not each.question.layer
    }


def shares_of(prepared: Prepared) -> dict[str, float]:
    work = defaultdict[str, float](float)
    for each in layers_of(prepared):
        work[each.answer] += each.question.work
    if not work.keys() - {FLOAT32}:
        return {FLOAT32: 1.0}
    total = sum(work.values())
    return {name: work[name] / total for name in FORMATS if name in work}


def would_gain(prepared: Prepared, questions: Iterable[Question]) -> bool:
    """Tell whether the safe formats are expected to make a float32 model much faster."""
    layers = [question for question in questions if question.layer]
    wide = sum(layer.costs[FLOAT32] for layer in layers)
    if wide < _MUCH_WORK:
        return False
    saved = wide - sum(layer.costs[fastest(layer.costs, SAFE_FORMATS)] for layer in layers)
    whole = max(wide, sum(kernel.weight * kernel.flops / 2 for kernel in prepared.kernels))
    return whole > _MUCH_GAIN * (whole - saved)
