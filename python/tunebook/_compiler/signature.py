"""The names and types that a compiled model carries, so that it can be run from files."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tunebook._compiler.frontend.models import Model
from tunebook._compiler.inputs import index_limit
from tunebook._compiler.passes.calls import dtype_of, shape_of
from tunebook._errors import TunebookError
from tunebook._tvm.targets import as_json

_FUNCTION, _VERSION = "tunebook_signature", 1


@dataclass(frozen=True)
class Input:
    name: str
    #: None where unknown or symbolic.
    shape: list[int | None] | None
    dtype: str | None


@dataclass(frozen=True)
class Signature:
    inputs: list[Input]
    #: Empty if the model does not name them.
    outputs: list[str]
    #: Random integers below this are valid wherever the model uses them as indices.
    index_limit: int | None
    target: dict[str, Any]

    @classmethod
    def of(cls, model: Model, target: tvm.target.Target) -> "Signature":
        params = model.mod["main"].params
        names = model.inputs or [str(param.name) for param in params]
        funcs = [f for f in model.mod.functions.values() if isinstance(f, tvm.tirx.PrimFunc)]
        limits = [limit for limit in map(index_limit, funcs) if limit is not None]
        inputs = [Input(n, shape_of(p), dtype_of(p)) for n, p in zip(names, params, strict=True)]
        return cls(inputs, list(model.outputs or ()), min(limits, default=None), as_json(target))

    def attach(self, mod: tvm.IRModule) -> None:
        """Add a function that returns this as JSON. Stock TVM has no need to call it."""
        text = json.dumps({"version": _VERSION, **asdict(self)}).encode()
        builder = relax.BlockBuilder()
        with builder.function(_FUNCTION, []):
            builder.emit_func_output(relax.const(np.frombuffer(text, "uint8").copy()))
        mod[_FUNCTION] = builder.get()[_FUNCTION]

    @classmethod
    def read(cls, machine: relax.VirtualMachine) -> "Signature | None":
        """Return None for a library that another tool compiled."""
        try:
            function = machine[_FUNCTION]
        except AttributeError:
            return None
        fields = json.loads(function().numpy().tobytes())
        if fields.pop("version") != _VERSION:
            raise TunebookError("the library was compiled by a later tunebook; upgrade this one")
        return cls(**fields | {"inputs": [Input(**entry) for entry in fields["inputs"]]})
