"""A compiled model that is loaded and can be called."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._runtime import processor
from tunebook._runtime.arguments import Array, Parameters, contiguous
from tunebook._runtime.destinations import Destinations
from tunebook._runtime.dtypes import code_of, dtype_of
from tunebook._runtime.library import open_ours
from tunebook._runtime.signature import Signature, TensorInfo, output_names
from tunebook._runtime.threads import thread_count, usable_cores


class Model:
    """A compiled model. Call it with its inputs in order, by name, or as one dict.

    An input is a NumPy array or anything with DLPack. The result is a dict of NumPy arrays in the
    model's order, which are the caller's to keep and to change. Any number of threads may call at
    once, as may a forked child.

    ``out=`` takes the arrays to write the outputs into: one, a list, or a dict by name.
    """

    def __init__(
        self,
        executable: _core.Executable,
        signature: Signature | None,
        threads: int | None,
        cores: int | None = None,
    ) -> None:
        """With no signature, as for another tool's library, inputs go in order and unchecked.

        ``cores`` limits the threads, in place of the cores that the calling thread may use.
        """
        self._executable, self._signature = executable, signature
        self._parameters = Parameters(signature) if signature else None
        self._output_names = [output.name for output in self.outputs]
        self._takes_out = all(entry.name != "out" for entry in self.inputs)
        self._threads = min(thread_count(threads), cores or usable_cores())
        device = processor.device_of(signature) if signature else processor.CPU
        executable.configure(self._threads, device, bool(signature and signature.bounds))

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Each has a ``name``, a ``shape`` and a ``dtype``."""
        return self._signature.inputs if self._signature else ()

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._signature.outputs if self._signature else ()

    @property
    def threads(self) -> int:
        """The most threads that one call uses."""
        return self._threads

    def __call__(self, /, *ordered: Any, **named: Any) -> dict[str, Array]:
        out = named.pop("out", None) if named and self._takes_out else None
        arrays = self._bind(ordered, named)
        if out is None:
            return self._run(arrays, ())
        destinations = Destinations(out, self.outputs, arrays)
        return destinations.filled(self._run(arrays, destinations.places))

    def _run(self, arrays: list[Array], places: Sequence[tuple[int, int]]) -> dict[str, Array]:
        try:
            results = self._executable.call(arrays, [code_of(a.dtype) for a in arrays], places)
        except TunebookError as error:
            if self._signature and self._signature.branch_inputs and "match_cast" in str(error):
                # The branch has read an input of the wrong shape. This says which.
                Parameters(self._signature, is_strict=True).bind(arrays, {})
            raise _failure(error) from None
        names, outputs = self._output_names, {}
        if len(names) != len(results):
            names = output_names(self.outputs, len(results))
        for number, (shape, code, memory) in enumerate(results):
            outputs[names[number]] = np.ndarray(shape, dtype_of(code), memory)
        return outputs

    def __repr__(self) -> str:
        takes, gives = (", ".join(t.name for t in side) for side in (self.inputs, self.outputs))
        return f"<tunebook model ({takes}) -> ({gives})>"

    def _bind(self, ordered: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        if self._parameters is None:
            return [contiguous(value, str(number)) for number, value in enumerate(ordered)]
        return self._parameters.bind(ordered, named)


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Load a library that ``tunebook compile`` wrote. It is code, so load only one that you trust.

    A call uses at most ``threads`` threads, and never more than the process has cores for.

    >>> model = tunebook.load("minilm.so", threads=2)  # doctest: +SKIP
    >>> model(input_ids=ids, attention_mask=mask)["last_hidden_state"]  # doctest: +SKIP
    """
    return Model(*open_ours(Path(path)), threads)


def call_unchecked(model: Model, inputs: list[Array]) -> list[Array]:
    """Run a model on contiguous arrays that are known to fit it. Checking many takes long."""
    return list(model._run(inputs, ()).values())


def trace(model: Model, inputs: Sequence[Array]) -> list[tuple[str, float, list[int]]]:
    """Run a model once. Return each call in it: the function, its seconds, its arguments' sizes."""
    arrays = model._bind(inputs, {})
    try:
        return model._executable.trace(arrays, [code_of(array.dtype) for array in arrays])
    except TunebookError as error:
        raise _failure(error) from None


def _failure(error: TunebookError) -> TunebookError:
    cause = re.sub(r"Check failed: .*? is false: ", "", " ".join(str(error).split()))
    if sizes := re.search(r"\((-?\d+) vs\. (-?\d+)\).*match_cast error", cause):
        cause = (
            f"it needs two sizes to be equal, but these inputs make them {sizes[1]} and {sizes[2]}"
        )
    return TunebookError(f"the model failed: {cause}")
