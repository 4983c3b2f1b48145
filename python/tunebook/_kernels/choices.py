"""What a pass would decide by a rule, and measuring may decide better.

A pass calls ``ask`` and does as it is told. Every option must give the same values, up to rounding.
With no database the answer is the rule's default; ``_tuning.graph_search`` finds better ones.

Options that never won when measured are not offered: weights packed four vectors wide, epilogues
or attention's projections kept apart, and Winograd's tile of 6.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm

from tunebook._ir.flow import likely_shape, sizes_of


class Site(NamedTuple):
    """Where a choice arises. It holds no names, so equal layers of any model are one site."""

    #: What is chosen, such as "convolution".
    kind: str
    #: What stays the same at another batch or length, such as the channels and the window.
    form: str
    #: The sizes that change with the model's inputs.
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.kind} ({self.form}; {'x'.join(map(str, self.sizes))})"


@dataclass(frozen=True)
class Question:
    site: Site
    #: Each option with a rough cost, in multiply-adds. Databases store the options' names, so a
    #: name must keep its meaning.
    costs: Mapping[str, float]
    default: str
    #: The variables of the pass's graph that the answer changes the making of. Measuring takes
    #: these, what lies between them, the copies before them and the element-wise work after them.
    variables: Sequence[Any]
    #: A layer's number format changes its values, so that is chosen for each layer and not for each
    #: site. Such a question has the layer's name and its multiply-adds.
    layer: str = ""
    work: float = 0
    #: Whether the model is mostly called for one row, as a decoder is. ``costs`` allow for that,
    #: and a time at the site's sizes would not.
    takes_steps: bool = False


#: Returns one of a question's options.
Answers = Callable[[Question], str]

_answers = contextvars.ContextVar[Answers]("answers")


def site_at(mod: tvm.IRModule, kind: str, form: str, tensor: Any) -> Site | None:
    """Return the site of a choice about a tensor, or None if its sizes depend on the data.

    Kernels for a range of sizes are written differently, so a range is a form of its own.
    """
    shape = likely_shape(mod, tensor)
    is_fixed = all(isinstance(size, int) for size in sizes_of(tensor) or ())
    return Site(kind, form if is_fixed else f"{form}, ranged", tuple(shape)) if shape else None


def by_rule(question: Question) -> str:
    return question.default


def ask(site: Site, costs: Mapping[str, float], default: str, variables: Sequence[Any]) -> str:
    return default if len(costs) == 1 else answer(Question(site, costs, default, variables))


def answer(question: Question) -> str:
    """Return the option to take. Only the first step of a ``Pass`` may ask."""
    return _answers.get(by_rule)(question)


def stored_number(site: Site, name: str) -> dict[str, int]:
    """Return ``{name: number}`` if a database holds that choice, from before it was a knob.

    The kernel's sketch then takes it for its default.
    """
    options = dict.fromkeys(map(str, range(1, 200)), 1.0)
    answer = ask(site._replace(kind=f"{site.kind} {name}"), options, "", ())
    return {name: int(answer)} if answer else {}


@contextlib.contextmanager
def answering(answers: Answers) -> Iterator[None]:
    token = _answers.set(answers)
    try:
        yield
    finally:
        _answers.reset(token)


@dataclass(frozen=True)
class Asked:
    """A question, its answer, and all that is needed to go on from there with another."""

    question: Question
    answer: str
    pass_name: str
    #: The module that the pass was given.
    graph: Any
