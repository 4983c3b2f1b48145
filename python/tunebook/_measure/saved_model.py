"""Passes a prepared model to a worker, through a file in the run's own temporary folder.

TVM serialises weights as text, at some 20 MB a second. So the large ones become further parameters
of ``main``, and their bytes follow the graph in the file.
"""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tunebook._compiler.kernels import Kernel
from tunebook._compiler.passes.calls import array_of
from tunebook._compiler.prepared import Prepared
from tunebook._compiler.signature import signature_of
from tunebook._runtime.signature import Signature

# Smaller constants stay in the graph, where an operator may need to know their values.
_LARGE_BYTES = 4096


@dataclass(frozen=True)
class SavedModel:
    """A model whose ``main`` takes the inputs of its signature, and then its large weights."""

    mod: tvm.IRModule
    signature: Signature
    #: Each kernel, with the names of the model's functions that it is.
    kernels: list[tuple[Kernel, list[str]]]
    rewrite: bool
    weight_count: int


@relax.expr_functor.mutator
class _WeightsToParameters(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        #: The parameter that stands for each constant.
        self.parameters: dict[Any, Any] = {}

    def visit_generic_const_(self, constant: Any) -> Any:
        array = array_of(constant)
        if array is None or array.nbytes < _LARGE_BYTES:
            return constant
        name = f"weights_{len(self.parameters)}"
        return self.parameters.setdefault(constant, relax.Var(name, constant.ty))


def save(prepared: Prepared, number: int, path: str) -> None:
    model = prepared.models[number]
    mod, lifter = model.mod.clone(), _WeightsToParameters(model.mod)
    main = lifter.visit_expr(mod["main"])
    parameters = [*main.params, *lifter.parameters.values()]
    mod["main"] = relax.Function(parameters, main.body, main.ret_ty, main.is_pure, main.attrs)
    kernels = [(k, k.functions[number]) for k in prepared.kernels if k.functions.get(number)]
    signature = signature_of(model, prepared.target)
    with Path(path).open("wb") as file:
        pickle.dump(
            SavedModel(mod, signature, kernels, prepared.rewrite, len(lifter.parameters)), file
        )
        for constant in lifter.parameters:
            pickle.dump(array_of(constant), file, pickle.HIGHEST_PROTOCOL)


def load(path: str) -> tuple[SavedModel, list[Any]]:
    """Return the model, and its large weights as tensors."""
    with Path(path).open("rb") as file:
        saved: SavedModel = pickle.load(file)
        return saved, [tvm.runtime.tensor(pickle.load(file)) for _ in range(saved.weight_count)]
