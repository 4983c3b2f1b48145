"""Passes a prepared model to a worker, through a file in the run's own temporary folder.

The large weights become further parameters of ``main``, and their bytes follow the graph.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tunebook._compiler.kernels import Kernel
from tunebook._compiler.lifting import without_weights
from tunebook._compiler.prepared import Prepared
from tunebook._compiler.signature import signature_of
from tunebook._runtime.signature import Signature


@dataclass(frozen=True)
class SavedModel:
    """A model whose ``main`` takes the inputs of its signature, and then its large weights."""

    mod: tvm.IRModule
    signature: Signature
    kernels: list[Kernel]
    rewrite: bool
    weight_count: int


def with_names_of(prepared: Prepared, known: Sequence[Kernel]) -> Prepared:
    """Rename each kernel after its structural equal in ``known``. Others get distinct names."""
    names = {tvm_ffi.StructuralKey(kernel.mod): kernel.name for kernel in known}
    kernels = [
        replace(kernel, name=names.get(tvm_ffi.StructuralKey(kernel.mod), f"other {kernel.name}"))
        for kernel in prepared.kernels
    ]
    return replace(prepared, kernels=kernels)


def save(prepared: Prepared, number: int, path: str) -> None:
    model = prepared.models[number]
    mod, weights = without_weights(model.mod)
    own = (kernel for kernel in prepared.kernels if number in kernel.functions)
    kernels = [replace(kernel, functions={0: kernel.functions[number]}) for kernel in own]
    signature = signature_of(model, prepared.target)
    with Path(path).open("wb") as file:
        pickle.dump(SavedModel(mod, signature, kernels, prepared.rewrite, len(weights)), file)
        for array in weights:
            pickle.dump(array, file, pickle.HIGHEST_PROTOCOL)


def load(path: str) -> tuple[SavedModel, list[Any]]:
    """Return the model, and its large weights as tensors."""
    with Path(path).open("rb") as file:
        saved: SavedModel = pickle.load(file)
        return saved, [tvm.runtime.tensor(pickle.load(file)) for _ in range(saved.weight_count)]
