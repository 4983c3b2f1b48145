"""Runs the graphs that ``torch.compile`` captures as compiled libraries, or else in PyTorch."""

import dataclasses
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tunebook._api.torch_backend.cache import Options, library_for
from tunebook._api.torch_backend.graph import Graph
from tunebook._api.torch_backend.weights import Snapshot
from tunebook._check.errors import Errors, Expected
from tunebook._comparing import compare
from tunebook._errors import TunebookError
from tunebook._runtime.model import Model
from tunebook._units import percent

#: For one graph. Beyond this its weights or sizes change too often for compiling to pay.
_MOST_LIBRARIES = 32
#: Loading a checkpoint changes a weight once. One that changes more often becomes an input.
_MOST_CHANGES = 1
#: The largest difference from PyTorch's result, as a share of that result's largest value.
_TOLERANCE = 1e-3


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> "CompiledGraph":
    """A ``mode`` chooses among Inductor's settings, and changes nothing here."""
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted((options or {}).keys() - known):
        raise TunebookError(f"there is no option {unknown[0]!r}; there are {', '.join(known)}")
    return CompiledGraph(module, example_inputs, Options(**options or {}))


@dataclass(frozen=True)
class _Library:
    model: Model
    #: The places among the arguments of the weights that it holds, and of its inputs.
    frozen: list[int]
    inputs: list[int]
    snapshot: Snapshot
    #: By place, how often a change to a weight has outdated an earlier library.
    changes: Counter[int]

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        """Return the places of the weights that are no longer those that it holds."""
        weights = [arguments[place] for place in self.frozen]
        return [self.frozen[number] for number in self.snapshot.changed(weights)]


class CompiledGraph:
    """Stands in for one graph. PyTorch passes it the weights with the inputs, in every call.

    Modules of one class share a graph, so it holds a library for each set of weights.
    """

    def __init__(self, module: Any, example_inputs: Sequence[Any], options: Options) -> None:
        self._module, self._options = module, options
        self._libraries: dict[tuple[Any, ...], _Library] = {}
        self._built, self._lock = 0, threading.Lock()
        self._graph: Graph | None = None
        try:
            self._graph = Graph(module, example_inputs)
        except TunebookError as error:
            self._give_up(error)

    def __call__(self, *arguments: Any) -> Any:
        graph = self._graph
        if graph is not None and (library := self._library(graph, arguments)) is not None:
            try:
                return graph.run(library.model, [arguments[place] for place in library.inputs])
            except TunebookError:
                pass  # PyTorch raises its own error for a bad index or a failed assertion
        return self._module(*arguments)

    def _library(self, graph: Graph, arguments: Sequence[Any]) -> _Library | None:
        weights = [arguments[place] for place in graph.weights]

        def key() -> tuple[Any, ...]:
            return *map(id, weights), *graph.variant(arguments)

        with self._lock:
            changes = Counter[int]()
            if (library := self._libraries.get(key())) is not None:
                if not (changed := library.changed(arguments)):
                    return library
                changes = library.changes + Counter(changed)
            if self._graph is None:  # another thread has given up
                return None
            try:
                library = self._build(graph, arguments, changes)
            except Exception as error:  # whatever it was, PyTorch can still run the graph
                self._give_up(error)
                return None
            # Building has shown that the graph changes nothing, so it may run an extra time.
            with torch.no_grad():
                expected = self._module(*arguments)  # a bad input raises here, as in PyTorch
            try:
                inputs = [arguments[place] for place in library.inputs]
                _require_equal(graph.run(library.model, inputs), expected, self._options.budget)
            except TunebookError as error:
                self._give_up(error)
                return None
            self._libraries[key()] = library
            for weight in weights:  # a library goes with its module
                weakref.finalize(weight, self._libraries.pop, key(), None)
            return library

    def _build(self, graph: Graph, arguments: Sequence[Any], changes: Counter[int]) -> _Library:
        self._built += 1
        if self._built > _MOST_LIBRARIES:
            raise TunebookError(f"its weights or sizes have changed {_MOST_LIBRARIES} times")
        passed = {place for place, count in changes.items() if count > _MOST_CHANGES}
        passed |= graph.tables(arguments)
        frozen = [place for place in graph.weights if place not in passed]
        inputs = sorted({*graph.inputs, *passed})
        # This comes first, so that a change during the build is noticed too.
        snapshot = Snapshot([arguments[place] for place in frozen], self._options.trust_weights)
        threads = self._options.threads or torch.get_num_threads()
        try:
            model = library_for(graph.export(arguments, inputs), threads, self._options)
        except TunebookError:
            if not graph.fix_sizes():
                raise
            self._libraries.clear()
            model = library_for(graph.export(arguments, inputs), threads, self._options)
        return _Library(model, frozen, inputs, snapshot, changes)

    def _give_up(self, cause: Exception) -> None:
        self._graph = None
        self._libraries.clear()
        warnings.warn(f"tunebook leaves a graph to PyTorch: {cause}", stacklevel=2)


def _require_equal(outputs: Sequence[Any], expected: Sequence[Any], budget: float | None) -> None:
    for number, (found, wanted) in enumerate(zip(outputs, expected, strict=True)):
        cause, tolerance = f"is {found.dtype}, not {wanted.dtype}", _TOLERANCE
        if wanted.is_floating_point():
            tolerance = max(tolerance, 16 * torch.finfo(wanted.dtype).eps)
        if found.dtype == wanted.dtype:
            cause = compare(_array(found), _array(wanted), tolerance).mismatch
            if cause and budget:
                error, _ = Errors([Expected(number, _array(wanted)).sums(_array(found))]).worst()
                cause = f"is off by {percent(error)}, where {percent(budget)} is allowed"
                cause *= error > budget
        if cause:
            raise TunebookError(
                f"output {number} of the compiled graph differs from PyTorch's: it {cause}"
            )


def _array(tensor: Any) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
