"""An AutoTVM task, and a config: one value for each of its knobs."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from tunebook.compat._table import Line
from tunebook.compat._values import needs_removed_compiler

# A word's place here is its place in a one-hot feature.
_ANNOTATIONS = (
    *("none", "vec", "unroll"),
    *(f"{unit}Idx.{axis}" for unit in ("block", "thread") for axis in "xyz"),
    *("vthread", "fuse"),
)


class Task:
    def __init__(self, name: str, args: tuple[Any, ...], old_workload: Any = None) -> None:
        self.name, self.args = name, args
        self.kwargs: dict[str, Any] = {}
        # TVM learnt these by running the template, so a loaded task never had them.
        self.config_space = self.flop = self.target = self.target_host = None
        self._old_workload = old_workload  # version 0.1 stored a key that the name does not give

    @property
    def workload(self) -> tuple[Any, ...]:
        return self._old_workload or (self.name, *self.args)

    def instantiate(self, config: object) -> NoReturn:
        raise needs_removed_compiler("Task.instantiate")

    def __repr__(self) -> str:
        return f"Task(func_name={self.name}, args={self.args}, workload={self.workload})"


class _Entity:
    _code: ClassVar[str]
    _attribute: ClassVar[str]

    def __init__(self, value: Any) -> None:
        setattr(self, self._attribute, value)

    @property
    def _value(self) -> Any:
        return getattr(self, self._attribute)

    def _features(self) -> list[Any]:
        return list(self._value)

    def apply(self, *_: object, **__: object) -> NoReturn:
        raise needs_removed_compiler("Applying a knob")

    def __repr__(self) -> str:
        return str(self._value)


class SplitEntity(_Entity):
    _code, _attribute = "sp", "size"


class ReorderEntity(_Entity):
    _code, _attribute = "re", "perm"


class AnnotateEntity(_Entity):
    _code, _attribute = "an", "anns"

    def _features(self) -> list[Any]:
        return [word == known for word in self._value for known in _ANNOTATIONS]


class OtherOptionEntity(_Entity):
    _code, _attribute = "ot", "val"

    def _features(self) -> list[Any]:
        return [self._value]


_ENTITIES = {
    entity._code: entity
    for entity in (SplitEntity, ReorderEntity, AnnotateEntity, OtherOptionEntity)
}


class ConfigEntity:
    """``config["tile_x"].size``, ``.perm``, ``.anns`` or ``.val`` is a knob's value."""

    def __init__(
        self,
        index: int,
        code_hash: str | None,
        entity_map: Mapping[str, Any],
        constraints: Sequence[Any] = (),
    ) -> None:
        self.index, self.code_hash = index, code_hash
        self.cost: float | None = None
        self.is_fallback = False
        self._entity_map = dict(entity_map)
        self._line: Line | None = None
        self._template = ""  # only version 0.1 has one

    @staticmethod
    def from_json_dict(json_dict: Mapping[str, Any]) -> "ConfigEntity":
        knobs = {}
        for name, code, value in json_dict["entity"]:
            if code not in _ENTITIES:
                raise ValueError(f"the knob {name!r} has the unknown type {code!r}")
            knobs[str(name)] = _ENTITIES[code](value)
        return ConfigEntity(json_dict["index"], json_dict.get("code_hash"), knobs)

    def to_json_dict(self) -> dict[str, Any]:
        knobs = [(name, knob._code, knob._value) for name, knob in self._entity_map.items()]
        return {"index": self.index, "code_hash": self.code_hash, "entity": knobs}

    def get_flatten_feature(self) -> NDArray[np.float32]:
        """Return the knobs as numbers, with annotations one-hot."""
        features = [number for knob in self._entity_map.values() for number in knob._features()]
        return np.array(features, dtype=np.float32)

    def __getitem__(self, name: str) -> Any:
        return self._entity_map[name]

    def __setitem__(self, name: str, entity: Any) -> None:
        self._entity_map[name] = entity

    def __contains__(self, name: str) -> bool:
        return name in self._entity_map

    def __repr__(self) -> str:
        return f"{list(self._entity_map.items())},{self.code_hash},{self.index}"
