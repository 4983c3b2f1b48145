"""A model as the compiler holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm


@dataclass(frozen=True)
class Origin:
    """What a model was converted from, and so what its library can be checked against."""

    #: An ONNX file, or a ``ModelProto``.
    onnx: Path | Any
    #: The PyTorch program that the ONNX file was exported from.
    program: Any = None
    #: A temporary folder that holds the file, and lives as long as this does.
    folder: Any = None
    #: Values of the graph to compute in place of its outputs, when looking for a fault.
    values: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Model:
    mod: tvm.IRModule
    #: What to call a lone kernel in reports.
    name: str = "main"
    #: The names that the model's own file gives, which need not be valid in TVM.
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    #: Of the model's file, followed by the files of its external weights.
    sha256: str | None = None
    #: The node of the model's graph that each label stands for. Variables are named by labels.
    nodes: Mapping[str, str] = field(default_factory=dict)
    #: The lowest and highest size of each symbolic dimension.
    bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: The names of the inputs' dimensions, as the model's file has them.
    dimensions: tuple[str, ...] = ()
    #: The inputs that only some branches read, with the shapes that they must have there.
    branch_inputs: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    origin: Origin | None = None
    #: The shape of each initialiser that the file lists as an input, and that became a constant.
    defaults: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
