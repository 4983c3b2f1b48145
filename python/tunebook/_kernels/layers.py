"""A layer whose arithmetic may take fewer bits, and the names of the formats that it may take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm

from tunebook._ir.flow import Flow
from tunebook._kernels.choices import Site
from tunebook._tvm.processor import Cpu

#: The kind of the sites at which a layer's format is asked for.
FORMAT = "format"
#: The formats of a plan, from the widest. Databases store these names. With ``INT8_WEIGHTS`` the
#: data keeps 16 bits, which suits a layer that waits for its weights.
FLOAT32, INT16, INT8_WEIGHTS, INT8 = FORMATS = "float32", "int16", "int8 weights", "int8"
#: Those whose error is small for any data, so that they need no samples.
SAFE_FORMATS = (FLOAT32, INT16)


@dataclass(frozen=True)
class Layer:
    site: Site
    #: For each format that it can take, the float32 multiply-adds that would take as long.
    costs: Mapping[str, float]
    #: Its own multiply-adds.
    work: float
    #: Takes a builder and a format other than float32, and returns the call that replaces it.
    emit: Callable[[Any, str], Any]


@dataclass(frozen=True)
class Surroundings:
    """The graph that a layer lies in."""

    mod: tvm.IRModule
    flow: Flow
    cpu: Cpu
    #: Whether the model is called for one row at a time after a first call, as a decoder is.
    takes_steps: bool = False
    #: What earlier layers have emitted and later ones may use again, such as a rounded input.
    shared: dict[Any, Any] = field(default_factory=dict)
