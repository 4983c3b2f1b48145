"""The table of converters, and a node as its converter sees it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx

from tunebook._compiler.frontend.builder.sizes import RefusalError, ShapeError
from tunebook._compiler.frontend.builder.tensor import Graph, Tensor

STANDARD, MICROSOFT, ML = "", "com.microsoft", "ai.onnx.ml"
#: The domain of the operators that we write for PyTorch's.
OURS = "tunebook"

#: A tensor, or a sequence whose length is known while compiling.
Value = Tensor | list[Tensor]
#: A graph that an attribute holds, as a function from its inputs to its outputs.
Subgraph = Callable[..., list[Any]]
Converter = Callable[..., Any]
_Converter = TypeVar("_Converter", bound=Converter)
_Option = TypeVar("_Option")

CONVERTERS: dict[tuple[str, str], Converter] = {}


class FailingGraphError(ShapeError):
    """A graph that an attribute holds has a node that makes no sense at its inputs' shapes."""

    def __init__(self, cause: str, subgraph: Subgraph) -> None:
        super().__init__(cause)
        self.subgraph = subgraph


def converts(*operators: str, domain: str = STANDARD) -> Callable[[_Converter], _Converter]:
    """Register a function as the converter of these operators.

    Its positional parameters are the node's inputs, with None for one that is left out, and its
    keyword-only parameters are the attributes. A first parameter called ``node`` gets the ``Node``.
    It returns a value, or a tuple of them. A node that has anything more is refused.
    """

    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update({(domain, operator): converter for operator in operators})
        return converter

    return register


def choose(name: str, value: Any, options: Mapping[Any, _Option]) -> _Option:
    """Look up what an attribute's value stands for."""
    if value not in options:
        raise RefusalError(f"its {name} {value!r} is not supported")
    return options[value]


def one_of(name: str, value: _Option, *allowed: _Option) -> _Option:
    return choose(name, value, {option: option for option in allowed})


def integers(value: Tensor | Sequence[int] | None) -> list[int] | None:
    """Read a setting that older opsets give as an attribute, and newer ones as a constant input."""
    if isinstance(value, Tensor):
        return [int(number) for number in value.array.flat]
    return None if value is None else list(value)


def schema_of(domain: str, operator: str, opset: int) -> Any:
    has_schema = onnx.defs.has(operator, opset, domain)
    return onnx.defs.get_schema(operator, opset, domain) if has_schema else None


@dataclass
class Node:
    graph: Graph
    operator: str
    domain: str
    opset: int
    inputs: list[Value | None]
    #: For each output, whether anything uses it.
    used: list[bool]
    attributes: dict[str, Any]
    name: str = ""
    _read: set[str] = field(default_factory=set)

    def attribute(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        if default is inspect.Parameter.empty and name not in self.attributes:
            raise RefusalError(f"it lacks the attribute {name}")
        return self.attributes.get(name, default)

    def only(self, **defaults: Any) -> None:
        """Refuse the node unless these attributes have these values, or are left out."""
        for name, default in defaults.items():
            one_of(name, self.attribute(name, default), default)

    def wants(self, output: int) -> bool:
        return output < len(self.used) and self.used[output]

    def settings(self, converter: Converter) -> dict[str, Any]:
        """Read the attributes that a converter takes, which are its keyword-only parameters."""
        every = inspect.signature(converter).parameters.values()
        return {
            p.name: self.attribute(p.name, p.default) for p in every if p.kind == p.KEYWORD_ONLY
        }

    def convert(self, converter: Converter) -> list[Value | None]:
        """Call a converter, and refuse whatever it did not read or give."""
        params = list(inspect.signature(converter).parameters.values())
        first = [self] if params and params[0].name == "node" else []
        settings = self.settings(converter)
        result = converter(*first, *self._arguments(params[len(first) :]), **settings)
        if unread := [name for name in self.attributes if not self._is_handled(name)]:
            raise RefusalError(f"its attribute {', '.join(unread)} is not supported")
        outputs = list(result) if isinstance(result, tuple) else [result]
        outputs += [None] * (len(self.used) - len(outputs))
        for place, output in enumerate(outputs):
            if output is None and self.wants(place):
                raise RefusalError(f"its output {place + 1} is not supported")
        return outputs

    def _arguments(self, params: Sequence[inspect.Parameter]) -> list[Value | None]:
        given = list(self.inputs)
        while given and given[-1] is None:
            given.pop()
        named = [param for param in params if param.kind == param.POSITIONAL_OR_KEYWORD]
        if not any(param.kind == param.VAR_POSITIONAL for param in params):
            for place in range(len(named), len(given)):
                if given[place] is not None:
                    raise RefusalError(f"its input {place + 1} is not supported")
        given += [None] * (len(named) - len(given))
        for place, param in enumerate(named):
            is_optional = param.default is None or "None" in str(param.annotation)
            if given[place] is None and not is_optional:
                raise RefusalError(f"it lacks its input {place + 1}")
        return given

    def _is_handled(self, name: str) -> bool:
        """Tell whether an attribute was read, or only spells out the standard's default."""
        if name in self._read:
            return True
        schema = schema_of(self.domain, self.operator, self.opset)
        declared = schema.attributes.get(name) if schema else None
        if declared is None or not declared.default_value.name:
            return False
        default = onnx.helper.get_attribute_value(declared.default_value)
        return bool(self.attributes[name] == plain(default))


def plain(value: Any) -> Any:
    """Return an attribute's value with text in place of bytes."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
