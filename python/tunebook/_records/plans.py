"""Plans of number formats, as a database keeps them: in its choices file, one plan a line."""

import json
from dataclasses import asdict, dataclass
from typing import Any

#: Lines of version 1 in that file are choices for single sites.
VERSION = 2


@dataclass(frozen=True)
class StoredPlan:
    """The format of each layer of one model, on one target, for one limit on the error."""

    target: dict[str, Any]
    #: A digest of the model and its sizes, and a name for people.
    model: str
    name: str
    max_error: float
    #: What was measured, against what, and on how many samples. 0 stands for made-up inputs.
    error: float
    reference: str
    samples: int
    #: Whether there were enough samples to try formats of 8 bits.
    tried_8_bits: bool
    #: By layer. One that is left out keeps float32.
    formats: dict[str, str]
    #: By site, the other choices about narrow layers, since those change the error too.
    choices: dict[str, str]
    #: Each format's share of the arithmetic.
    shares: dict[str, float]
    #: The error of each plan that was tried, with its seconds for a run; the last is this plan.
    tried: list[list[float]]
    #: The format of each node that a narrower one would make faster, but too inexact.
    wide: dict[str, str]

    def line(self) -> bytes:
        return json.dumps({"version": VERSION} | asdict(self), separators=(",", ":")).encode()

    def is_sound(self) -> bool:
        tables = self.target, self.formats, self.choices, self.shares, self.wide
        if not all(isinstance(table, dict) for table in tables) or type(self.samples) is not int:
            return False
        if not isinstance(self.tried, list) or not self.tried:
            return False
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in self.tried):
            return False
        texts = self.model, self.name, self.reference, *self.formats.values()
        errors, times = zip(*self.tried, strict=True)
        numbers = self.max_error, self.error, *self.shares.values(), *errors, *times
        return (
            all(isinstance(x, str) for x in (*texts, *self.choices.values(), *self.wide.values()))
            and all(type(number) in (int, float) and 0 <= number < 1e30 for number in numbers)
            and min(self.max_error, *times) > 1e-30
        )
