"""Turns whatever a user calls a model into a TVM module."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
import webencodings
from tvm import relax, tirx

from tunebook._compiler.frontend import pytorch
from tunebook._compiler.frontend.dimensions import Dims, GivenSizes, Shapes, some_of
from tunebook._compiler.frontend.model import Model, Origin
from tunebook._compiler.frontend.modules import from_module
from tunebook._compiler.frontend.named import named_kernel
from tunebook._errors import TunebookError
from tunebook._schedules.given import as_given
from tunebook._tvm.messages import reason

#: An ONNX model, a PyTorch program, an IRModule, a PrimFunc, a path or a kernel's name.
ModelLike = Any

_SCRIPT = re.compile(r"^\s*@\w+\.(ir_module|prim_func|function)\b", re.MULTILINE)
# Every ONNX writer begins with the IR version, and a PyTorch program is a zip archive.
_ONNX, _ZIP = b"\x08", b"PK\x03\x04"
_ELF = b"\x7fELF"


def load_all(
    sources: Sequence[ModelLike], shapes: Shapes | None, dims: Dims | None = None
) -> list[Model]:
    """Load models that share one set of shapes and dimensions, each of which must fit one."""
    given = GivenSizes(shapes or {}, dims or {})
    models = [_load(source, given) for source in sources]
    inputs = [name for model in models for name in model.inputs or ()]
    for name in given.shapes:
        if name not in inputs:
            hint = f"The inputs are {some_of(inputs)}." if inputs else "A lone kernel takes none."
            raise TunebookError(f"a shape was given for {name!r}, which is no input. {hint}")
    named = list(dict.fromkeys(name for model in models for name in model.dimensions))
    for name in given.dims:
        if name not in named:
            hint = f"The named ones are {some_of(named, 12)}." if named else "None has a name."
            raise TunebookError(f"a size was given for {name!r}, which is no dimension. {hint}")
    return models


def _load(source: ModelLike, given: GivenSizes) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        if not Path(source).exists() and re.fullmatch(r"\w\w+:[^/\\]*", str(source)):
            return Model(named_kernel(str(source)), str(source))
        content, sha256 = read(Path(source)), _sha256(Path(source))
        return replace(_load(content, given), sha256=sha256)
    if isinstance(source, tvm.s_tir.Schedule):
        source = as_given(source)
    if isinstance(source, tirx.PrimFunc | relax.Function):
        source = tvm.IRModule({"main": source.with_attr("global_symbol", "main")})
    if isinstance(source, tvm.IRModule):
        return from_module(source, given)
    if (origin := origin_of(source)) is None:
        kinds = (
            "an ONNX model, a PyTorch ExportedProgram, an IRModule, a PrimFunc, a Schedule, a path"
        )
        raise TunebookError(f"a model is {kinds} or a kernel's name, not {type(source).__name__}")
    from tunebook._compiler.frontend.onnx.convert import from_onnx  # onnx is slow to import

    if origin.program is not None:
        given = replace(pytorch.with_bounds(origin.program, given), trusts_names=True)
    model = replace(from_onnx(origin.onnx, given, origin.values), origin=origin)
    if origin.program is not None and origin.values is None:
        names = pytorch.output_names(origin.program)
        if len(set(names)) == len(model.outputs or ()):
            return replace(model, outputs=names)
    return model


def _sha256(path: Path) -> str:
    """Hash a model's file, followed by the files of its external weights."""
    paths, digest = [path], hashlib.sha256()
    if _start_of(path).startswith(_ONNX):
        from tunebook._compiler.frontend.onnx.files import readable_weights_files

        paths += readable_weights_files(path)
    for each in paths:
        with each.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def origin_of(source: ModelLike) -> Origin | None:
    """Return a model that is no module of TVM's own as ONNX."""
    if type(source).__name__ == "ExportedProgram":
        return pytorch.exported(source)
    if type(source).__name__ == "ModelProto":
        return Origin(source)
    return source if isinstance(source, Origin) else None


def files_of(sources: Iterable[ModelLike]) -> Iterator[Path]:
    """Yield the files that models are read from, with those of an ONNX model's external weights."""
    for source in sources:
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113
            yield (path := Path(source))
            if _start_of(path).startswith(_ONNX):
                from tunebook._compiler.frontend.onnx.files import weights_files

                yield from weights_files(path)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_ZIP))


def read(path: Path) -> Any:
    """Open a file of any of the kinds we know, told apart by content."""
    if not path.is_file():
        raise TunebookError(
            f"{path} is {'a folder' if path.is_dir() else 'not there'}. "
            "Give the path of an ONNX or .pt2 file."
        )
    start = _start_of(path)
    if start.startswith(_ONNX):
        return Origin(path)
    if start == _ZIP:
        return pytorch.read(path)
    if start == _ELF:
        raise TunebookError(
            f"{path} is a library, not a model. Give the file that it was compiled from, or try "
            "`tunebook run`, `info` or `profile` on it."
        )
    text, _ = webencodings.decode(path.read_bytes(), "utf-8")
    try:
        if text.lstrip().startswith("{"):
            return tvm.ir.load_json(text)
        if _SCRIPT.search(text):
            return tvm.script.from_source(_definition(text))
    except Exception as error:  # each of the parsers has errors of its own
        raise TunebookError(f"cannot read {path}: {reason(error)}") from error
    if text.startswith("version https://git-lfs"):
        raise TunebookError(f"cannot read {path}: it is a Git LFS pointer. Run: git lfs pull")
    kinds = "ONNX, a saved TVM module or TVMScript, nor a PyTorch program"
    raise TunebookError(
        f"cannot read {path}: it is not {kinds}. "
        "Export the model to ONNX, or save it with torch.export.save."
    )


def _definition(script: str) -> str:
    """Drop a script's imports: TVM's parser takes one definition, and knows I, R and T."""
    lines = script.splitlines()
    return "\n".join("" if line.startswith(("import ", "from ")) else line for line in lines)
