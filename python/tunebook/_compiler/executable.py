"""Hands a module that TVM has built or linked in this process to our runtime."""

import functools
import os
import tarfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm

from tunebook import _core
from tunebook._compiler import link
from tunebook._compiler.build import Built, as_graph, build
from tunebook._compiler.passes.check_indices import check_indices
from tunebook._compiler.pipeline import has_main, is_graph
from tunebook._compiler.prepared import Prepared
from tunebook._compiler.shadowing import shadowing_warnings
from tunebook._compiler.signature import attach, signature_of
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.library import not_a_model, start_runtime, with_signature
from tunebook._runtime.model import Model
from tunebook._runtime.signature import FUNCTION, Precision, Signature, TensorInfo
from tunebook._runtime.threads import usable_cores
from tunebook._schedules.backends import backend_of
from tunebook._tvm import portable, targets
from tunebook._tvm.lock import tvm_lock
from tunebook._tvm.messages import reason


class CompiledModel(Built):
    """An executable for ``relax.VirtualMachine``, which can also be called as a loaded model is."""

    others: "Sequence[CompiledModel]"

    def __init__(self, built: Built, signature: Signature) -> None:
        self.__dict__.update(built.__dict__)  # making the program again would hash every weight
        self.signature = signature
        #: The initialisers that a call may override, and how to compile some as inputs.
        self._overridable: frozenset[str] = frozenset()
        self._variant: Callable[[frozenset[str]], Any] | None = None
        start_runtime()  # before anything makes TVM link the kernels to its own thread pool
        self._cores = usable_cores()  # now, since the first caller may be pinned to one

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.signature.outputs

    def __call__(self, /, *ordered: Any, **named: Any) -> dict[str, Array]:
        if self._variant is not None:
            by_name = ordered[0] if len(ordered) == 1 and isinstance(ordered[0], Mapping) else ()
            if names := self._overridable.intersection([*by_name, *named]):
                outputs: dict[str, Array] = self._variant(names)(*ordered, **named)
                return outputs
        return self._model(*ordered, **named)

    def _allow_overriding(
        self, names: Iterable[str], variant: Callable[[frozenset[str]], Any]
    ) -> None:
        self._overridable, self._variant = frozenset(names), functools.cache(variant)

    def export_library(self, file_name: str | os.PathLike[str], **options: Any) -> Any:
        """Write a library as ``tunebook compile`` does. With any of TVM's options, TVM does it."""
        for message in shadowing_warnings(Path(file_name)):
            warnings.warn(message, stacklevel=2)
        if options and self.others:
            raise TunebookError(f"a library for {portable.NAME} takes none of TVM's options")
        if options:
            return super().export_library(os.fspath(file_name), **options)
        return link.export(self, self.target, Path(file_name))

    @functools.cached_property
    def _model(self) -> Model:
        """Made at the first call, since the model may be meant for another machine."""
        target = targets.resolve(self.signature.target)
        if not targets.is_native(target):
            raise TunebookError(f"this machine does not run {targets.triple(target)} code")
        module = self.jit()
        executable = _core.Executable.of_module(module.__chandle__())
        return Model(
            executable, self.signature, self.signature.target.get("num-cores"), self._cores
        )


def build_model(prepared: Prepared, scheduled: tvm.IRModule, sources: Mapping[str, str]) -> Any:
    """Build the first model of ``prepared``, with the kernels that ``scheduled`` has for it.

    ``sources`` says, by name, where each kernel's schedule came from.
    """
    model, target = prepared.models[0], prepared.target
    if not is_graph(scheduled):
        model, scheduled = as_graph(model), as_graph(replace(model, mod=scheduled)).mod
    if not has_main(scheduled):
        return build(scheduled, target)
    if targets.is_cpu(target):
        check_indices(scheduled, model.mod)
    signature = signature_of(model, target, prepared.kernels, sources)
    prefix = ""
    if level := portable.level_of(target):
        prefix = f"{level.name.replace('-', '_')}_"
        kernels = [
            replace(k, functions=[prefix + f for f in k.functions]) for k in signature.kernels
        ]
        signature = replace(signature, kernels=kernels, targets=[e.name for e in portable.LEVELS])
    attach(signature, scheduled)
    return CompiledModel(build(scheduled, target, prefix=prefix), signature)


def with_precision(model: CompiledModel, precision: Precision) -> CompiledModel:
    """Note in a model's signature what was measured after it was built."""
    signature, alone = replace(model.signature, precision=precision), tvm.IRModule()
    attach(signature, alone)
    lowered = model.lowered.clone()
    with tvm_lock, model.target:
        lowered[FUNCTION] = backend_of(model.target).lowering()(alone)[FUNCTION]
    noted = CompiledModel(Built(lowered, model.target, model.code), signature)
    noted.others = [with_precision(other, precision) for other in model.others]
    return noted


def open_archive(path: Path) -> tuple[_core.Executable, Signature | None]:
    """Link and open a ``.tar`` of object files."""
    start_runtime()
    try:
        module = tvm.runtime.load_module(str(path.resolve()))
    except (RuntimeError, ValueError, tarfile.TarError) as error:
        raise not_a_model(path, reason(error)) from error
    return with_signature(_core.Executable.of_module(module.__chandle__()))
