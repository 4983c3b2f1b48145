"""The target ``x86-64``: the levels of processor that one library holds code for."""

import platform
import sys
from dataclasses import dataclass
from typing import Any

from tunebook import _core

NAME = "x86-64"

_AVX2 = "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"


@dataclass(frozen=True)
class Level:
    name: str
    mcpu: str
    #: What a processor must have, by LLVM's names. The last is not implied by ``mcpu`` if the
    #: level has a ``base``.
    features: tuple[str, ...]
    #: The level that has the same code, in a model with no integer arithmetic.
    base: "Level | None" = None

    @property
    def runs_here(self) -> bool:
        return _is_x86() and {*self.features}.isdisjoint(_core.missing_features())

    def config(self, threads: object = None) -> dict[str, Any]:
        """Return its target. The key tells passes to lay weights out alike for all levels."""
        config: dict[str, Any] = {"kind": "llvm", "mcpu": self.mcpu, "keys": ["cpu", NAME]}
        config |= {"mattr": [f"+{self.features[-1]}"]} if self.base else {}
        config |= {"num-cores": threads} if threads else {}
        return config | ({} if _is_x86() else {"mtriple": "x86_64-linux-gnu"})


AVX2, AVX512 = Level("avx2", "x86-64-v3", _AVX2), Level("avx512", "x86-64-v4", _AVX512)
#: The best first.
LEVELS = (
    Level("avx512-vnni", AVX512.mcpu, (*_AVX512, "avx512vnni"), AVX512),
    AVX512,
    Level("avx2-vnni", AVX2.mcpu, (*_AVX2, "avxvnni"), AVX2),
    AVX2,
)


def _is_x86() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def leading_level() -> Level:
    """Return the level that is compiled first, and tuned: the best that this machine runs."""
    return next((level for level in LEVELS if level.runs_here), AVX2)


def level_of(target: Any) -> Level | None:
    """Return None for a target that is not one of those of ``x86-64``."""
    if NAME not in map(str, target.keys):
        return None
    own = str(target.attrs.get("mcpu")), [str(name) for name in target.attrs.get("mattr") or ()]
    return next((e for e in LEVELS if (e.mcpu, e.config().get("mattr", [])) == own), None)
