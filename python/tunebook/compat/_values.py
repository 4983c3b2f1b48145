"""The values that Ansor and AutoTVM records share: targets, error numbers and hashable JSON."""

import enum
import json
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from tunebook._errors import TunebookError
from tunebook._records.records import parse_target


class MeasureErrorNo(enum.IntEnum):
    """How a measurement ended."""

    NO_ERROR = 0
    INSTANTIATION_ERROR = 1
    COMPILE_HOST = 2
    COMPILE_DEVICE = 3
    RUNTIME_DEVICE = 4
    WRONG_ANSWER = 5
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7
    UNKNOWN_ERROR = 8


class TargetKind(NamedTuple):
    name: str

    def __str__(self) -> str:
        return self.name


class Target:
    """A target as TVM 0.19 showed it. It prints as it was spelled, and equals other spellings."""

    def __init__(self, target: object) -> None:
        if target is None:
            raise TunebookError('A target is needed, such as "llvm" or a record\'s own.')
        self._text = json.dumps(dict(target)) if isinstance(target, Mapping) else str(target)
        parsed = parse_target(self._text)
        self._canonical = parsed.text
        self.kind = TargetKind(parsed.kind)
        self.keys = parsed.keys
        self.model = parsed.model

    def _option(self, name: str) -> str:
        options = (word.partition("=") for word in shlex.split(self._canonical)[1:])
        return next((value for flag, _, value in options if flag == f"-{name}"), "")

    @property
    def mcpu(self) -> str:
        return self._option("mcpu")

    @property
    def arch(self) -> str:
        return self._option("arch")

    @property
    def device_name(self) -> str:
        return self._option("device")

    @property
    def mattr(self) -> list[str]:
        return [feature for feature in self._option("mattr").split(",") if feature]

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self._canonical == other._canonical

    def __hash__(self) -> int:
        return hash(self._canonical)


class _HashableDict(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def frozen(value: Any) -> Any:
    """Return a JSON value in a form that can key a dict: lists become tuples."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    return _HashableDict(value) if isinstance(value, dict) else value


def needs_removed_compiler(what: str) -> TunebookError:
    return TunebookError(
        f"{what} needs the compiler behind Ansor and AutoTVM, which TVM removed after 0.19. "
        "To build this very schedule, use TVM 0.19. For today's TVM, tune the model with "
        "`tunebook tune` and build it with `tunebook compile`."
    )
