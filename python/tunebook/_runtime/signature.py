"""What a library says of itself. It has a function that returns this as JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from tunebook._errors import TunebookError

FUNCTION = "tunebook_signature"
VERSION = 3
#: The function of a library that its program calls for each weight.
WEIGHT_FUNCTION = "tunebook_weight"
#: In the environment, a level for a library for ``x86-64`` to pick, if the processor has it.
LEVEL_VARIABLE = "TUNEBOOK_X86_TARGET"

#: A fixed size, the name of a dimension that varies, or None for a size that is not known.
Size = int | str | None


@dataclass(frozen=True)
class TensorInfo:
    """One input or output of a model. Its shape or data type is None if it is not known."""

    name: str
    shape: tuple[Size, ...] | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class KernelInfo:
    name: str
    #: The library's functions that are this kernel.
    functions: list[str]
    #: For one call, or None if that depends on a size that varies.
    flops: int | None
    #: Where its schedule came from: exact, borrowed, default or built in.
    source: str
    #: The nodes of the model's graph that it computes.
    nodes: list[str]
    #: The number format of its arithmetic. Libraries before version 3 do not say.
    format: str | None = None
    #: Since version 3, a call's ``flops``, those in ``float32_flops`` that take as long, its
    #: ``weight_bytes`` and its other ``bytes``. Each is a number, or a formula of a call's sizes.
    work: dict[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Precision:
    """What came of allowing a model an error."""

    max_error: float
    #: In the worst output, against ``reference``. None if it was not measured.
    error: float | None = None
    reference: str = ""
    #: The real samples that it was measured on. With 0, the inputs were made up.
    samples: int = 0
    #: Each format's share of the arithmetic.
    shares: dict[str, float] = field(default_factory=lambda: {"float32": 1.0})
    #: Why layers are wider than they might be, if they are.
    note: str = ""

    @property
    def is_narrow(self) -> bool:
        return bool(self.shares.keys() - {"float32"})


@dataclass(frozen=True)
class Signature:
    """The fields after ``target`` came with version 2, and keep their defaults in version 1."""

    inputs: tuple[TensorInfo, ...]
    #: Empty if a library of version 1 does not name them.
    outputs: tuple[TensorInfo, ...]
    #: Random integers below this are valid wherever the model uses them as indices.
    index_limit: int | None
    target: dict[str, Any]
    #: The instruction sets that the code may use, by LLVM's names.
    features: list[str] | None = None
    #: The lowest and highest size of each named dimension that has them.
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    kernels: list[KernelInfo] = field(default_factory=list)
    model_sha256: str | None = None
    tunebook: str | None = None
    tvm: str | None = None
    #: Since version 3, for a library that was compiled with ``max_error``.
    precision: Precision | None = None
    #: The inputs that only some branches read. The library checks their shapes in those branches.
    branch_inputs: list[str] = field(default_factory=list)
    #: The levels of processor that a library for ``x86-64`` serves, the best first. The rest of
    #: the signature is then that of the level which was picked.
    targets: list[str] = field(default_factory=list)

    def to_json(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}).encode()

    @classmethod
    def from_json(cls, text: bytes) -> "Signature":
        fields = json.loads(text)
        version = fields.pop("version")
        if version > VERSION:
            raise TunebookError("the library was compiled by a later tunebook; upgrade this one")
        if version == 1:
            fields["outputs"] = [{"name": name} for name in fields["outputs"]]
        for side in ("inputs", "outputs"):
            fields[side] = tuple(_tensor(**entry) for entry in fields[side])
        fields["bounds"] = {name: tuple(ends) for name, ends in fields.get("bounds", {}).items()}
        fields["kernels"] = [KernelInfo(**entry) for entry in fields.get("kernels", [])]
        if fields.get("precision"):
            fields["precision"] = Precision(**fields["precision"])
        return cls(**fields)


def _tensor(name: str, shape: list[Size] | None = None, dtype: str | None = None) -> TensorInfo:
    return TensorInfo(name, None if shape is None else tuple(shape), dtype)


def device_name(config: dict[str, Any] | None) -> str:
    names = ((config or {}).get(name) for name in ("mcpu", "arch", "model", "device", "kind"))
    return str(next(filter(None, names), "an unnamed device"))


def shape_text(shape: tuple[Size, ...] | None) -> str:
    if shape is None:
        return "?"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def output_names(known: tuple[TensorInfo, ...], count: int) -> list[str]:
    """Name a model's outputs, by number if the library does not name them all."""
    if len(known) == count:
        return [output.name for output in known]
    return [f"output_{number}" for number in range(count)]
