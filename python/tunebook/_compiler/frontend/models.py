"""Turns whatever a user calls a model into a TVM module with fixed input shapes."""

import hashlib
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.pipeline import has_main
from tunebook._errors import TunebookError
from tunebook._schedules.analysis import constant
from tunebook._tvm.messages import reason

ModelLike = Any  # an IRModule, a PrimFunc, an ONNX ModelProto, a path or a kernel's name
Shapes = Mapping[str, Sequence[int]]

_SCRIPT = re.compile(rb"^\s*@\w+\.(ir_module|prim_func|function)\b", re.MULTILINE)


@dataclass(frozen=True)
class Model:
    mod: tvm.IRModule
    #: What to call a lone kernel in reports.
    name: str = "main"
    #: The names that the model's own file gives. TVM alters those of inputs and drops the others.
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    #: Of the model's file.
    sha256: str | None = None
    #: The node of the model's graph that each label stands for. Variables are named by labels.
    nodes: Mapping[str, str] = field(default_factory=dict)
    #: The lowest and highest size of each symbolic dimension.
    bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)


def load_all(sources: Sequence[ModelLike], shapes: Shapes | None) -> list[Model]:
    """Load models that share one set of input shapes, each of which must fit some input."""
    models = [_load(source, shapes or {}) for source in sources]
    known = [name for model in models for name in model.inputs or ()]
    for name in shapes or {}:
        if name not in known:
            hint = f"The inputs are {', '.join(known)}." if known else "A lone kernel takes none."
            raise TunebookError(f"a shape was given for {name!r}, which is no input. {hint}")
    return models


def load(source: ModelLike, shapes: Shapes | None = None) -> Model:
    return load_all([source], shapes)[0]


def _load(source: ModelLike, shapes: Shapes) -> Model:
    if isinstance(source, tirx.PrimFunc | relax.Function):
        source = tvm.IRModule({"main": source.with_attr("global_symbol", "main")})
    if isinstance(source, tvm.IRModule):
        return _from_module(source, shapes)
    if type(source).__name__ == "ModelProto":
        return _from_onnx(source, shapes)
    if not isinstance(source, str | os.PathLike):
        kinds = "an IRModule, a PrimFunc, an ONNX model, a path or a kernel's name"
        raise TunebookError(f"a model is {kinds}, not {type(source).__name__}")
    path = Path(source)
    if not path.exists() and re.fullmatch(r"\w\w+:[^/\\]*", str(source)):
        return Model(named_kernel(str(source)), str(source))
    if not path.is_file():
        raise TunebookError(f"{path} is {'a folder' if path.is_dir() else 'not there'}")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return replace(_load(_read(path), shapes), sha256=digest)


def _read(path: Path) -> Any:
    """Parse a file of any of the kinds we know, told apart by content."""
    data = path.read_bytes()
    try:
        if not data.startswith(b"\x08"):  # every ONNX writer begins with the IR version
            is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
            text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
            if text.lstrip().startswith("{"):
                return tvm.ir.load_json(text)
            if _SCRIPT.search(text.encode()):
                return tvm.script.from_source(_definition(text))
            raise ValueError("it is not ONNX, a saved TVM module or TVMScript")
        import onnx

        return onnx.load(path, format="protobuf")
    except Exception as error:  # each of the three parsers has errors of its own
        raise TunebookError(f"cannot read {path}: {reason(error)}") from error


def _definition(script: str) -> str:
    """Drop a script's imports: TVM's parser takes one definition, and knows I, R and T."""
    lines = script.splitlines()
    return "\n".join("" if line.startswith(("import ", "from ")) else line for line in lines)


def _from_onnx(proto: Any, shapes: Shapes) -> Model:
    from tvm.relax.frontend.onnx import from_onnx

    graph = proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    declared = {
        value.name: [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
            for dim in value.type.tensor_type.shape.dim
        ]
        for value in graph.input
        if value.name not in weights
    }
    _check_shapes(declared, shapes)
    missing = [
        f"input {name!r} has the symbolic dimensions "
        f"{', '.join(size for size in sizes if isinstance(size, str))}: "
        f"give its shape, as in --shape {name}={_spell([str(size).upper() for size in sizes])}"
        for name, sizes in declared.items()
        if name not in shapes and any(isinstance(size, str) for size in sizes)
    ]
    if missing:
        raise TunebookError(";\n".join(missing))
    if not graph.output:
        raise TunebookError("the ONNX model has no outputs; the file may be cut short")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fixed = {name: list(shapes[name]) for name in declared if name in shapes}
            mod = from_onnx(proto, shape_dict=fixed)
    except Exception as error:  # the importer lets through whatever an operator's converter raises
        raise TunebookError(f"TVM cannot import the model: {reason(error)}") from error
    return Model(mod, inputs=tuple(declared), outputs=tuple(value.name for value in graph.output))


def _from_module(mod: tvm.IRModule, shapes: Shapes) -> Model:
    if not has_main(mod):
        return Model(mod)
    params = {str(param.name): param for param in mod["main"].params}
    sizes = {
        name: list(param.ty.shape.values)
        for name, param in params.items()
        if isinstance(getattr(param.ty, "shape", None), relax.ShapeExpr)
    }
    _check_shapes({name: [constant(n) or str(n) for n in sizes[name]] for name in sizes}, shapes)
    bound = {
        size: tirx.const(given, "int64")
        for name in sizes.keys() & shapes.keys()
        for size, given in zip(sizes[name], shapes[name], strict=True)
        if isinstance(size, tirx.Var)
    }
    if bound:
        mod = relax.transform.BindSymbolicVars(bound, "main")(mod)
    return Model(mod, inputs=tuple(params))


def _spell(sizes: Sequence[int | str]) -> str:
    return "x".join(map(str, sizes))


def _check_shapes(declared: Mapping[str, Sequence[int | str]], shapes: Shapes) -> None:
    for name, sizes in declared.items():
        given = shapes.get(name)
        if given is None or not sizes:
            continue
        pairs = zip(sizes, given, strict=False)
        fits = all(n > 0 and (isinstance(size, str) or size == n) for size, n in pairs)
        if len(given) != len(sizes) or not fits:
            raise TunebookError(f"input {name!r} is {_spell(sizes)}, which {_spell(given)} is not")
