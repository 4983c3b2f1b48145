"""Turns a graph that ``torch.compile`` captured into an exported program with frozen weights."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tunebook._compiler.frontend.aten.export import calls
from tunebook._errors import TunebookError
from tunebook._runtime.model import Model

_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.float32, torch.float64}
#: A size with no bound gets this one, times four as often as it takes to hold the size.
_FIRST_BOUND = 64
_ALIGNMENT = 64
#: The methods that tell how a tensor lies in memory, which an exported program forgets.
_LAYOUT_METHODS = "stride", "storage_offset", "is_contiguous", "data_ptr"


class Graph:
    """Sorts a graph's arguments, by their places, into weights, inputs, sizes and other numbers.

    Raises if a library would not do all that the graph does.
    """

    def __init__(self, module: Any, examples: Sequence[Any]) -> None:
        self._module = module
        nodes = module.graph.find_nodes(op="placeholder")
        values = [node.meta["example_value"] for node in nodes]
        outputs = [_value(node) for node in module.graph.output_node().args[0]]
        _require_supported(module, values, outputs)
        self.weights: list[int] = []
        self.inputs: list[int] = []
        #: For each symbol that is a size of an input: the input's place, the axis, and its bound.
        self._dims: dict[str, tuple[int, int, int | None]] = {}
        numbers = []
        for place, (node, value) in enumerate(zip(nodes, values, strict=True)):
            # A float that varies is passed as a tensor.
            if not torch.is_tensor(value) or node.meta["grapharg"].pass_arg_as_tensor:
                numbers.append(place)
            elif _is_weight(examples[place]):
                self.weights.append(place)
            else:
                self.inputs.append(place)
                for axis, size in enumerate(value.shape):
                    if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                        self._dims.setdefault(str(size), (place, axis, _upper_bound(size)))
        self._tables = [at for at in self.weights if _is_table(nodes[at])]
        self._symbols = {at: [str(n) for n in values[at].shape] for at in self.inputs}
        #: The numbers that are sizes of inputs, with their symbols.
        self._sizes = {at: str(values[at]) for at in numbers if str(values[at]) in self._dims}
        self._numbers = [at for at in numbers if at not in self._sizes]
        #: The order in memory of each output's axes, unless it is the usual one.
        self._orders = [None if out.is_contiguous() else _axis_order(out) for out in outputs]

    def tables(self, arguments: Sequence[Any]) -> set[int]:
        """Return the weights that are only looked up in, and so are as fast when passed as inputs.

        An input that is not aligned and contiguous would be copied in every call.
        """
        return {
            place
            for place in self._tables
            if arguments[place].is_contiguous() and arguments[place].data_ptr() % _ALIGNMENT == 0
        }

    def variant(self, arguments: Sequence[Any]) -> list[Any]:
        """Return what else, besides the weights, a library is compiled for."""
        numbers = (arguments[place] for place in self._numbers)
        # As text, NaN equals itself, and 0.0 does not equal -0.0.
        values = [repr(n.item() if torch.is_tensor(n) else n) for n in numbers]
        if not self._dims:
            return [*values, *(arguments[place].shape for place in self.inputs)]
        return [*values, *self._bounds(arguments).values()]

    def fix_sizes(self) -> bool:
        """From now on, export for one size at a time. Return whether any size varied."""
        varied, self._dims = bool(self._dims), {}
        self._numbers, self._sizes = [*self._numbers, *self._sizes], {}
        return varied

    def run(self, model: Model, inputs: Sequence[Any]) -> list[Any]:
        arrays = model(*[tensor.numpy(force=True) for tensor in inputs])
        outputs = [torch.from_numpy(array) for array in arrays.values()]
        for number, order in enumerate(self._orders):
            if order is not None:  # the code that follows may take a view that depends on it
                found = outputs[number]
                laid_out = torch.empty_permuted(found.shape, order, dtype=found.dtype)
                outputs[number] = laid_out.copy_(found)
        return outputs

    def export(self, arguments: Sequence[Any], passed: Sequence[int]) -> Any:
        """Return a program that takes the arguments at these places, and holds the others."""
        bounds = self._bounds(arguments)
        dims = {name: torch.export.Dim(name, min=1, max=high) for name, high in bounds.items()}
        shapes = tuple(
            {axis: dims[n] for axis, n in enumerate(self._symbols.get(at, ())) if n in dims}
            for at in passed
        )
        try:
            with torch.inference_mode(False), torch.no_grad():
                inputs = tuple(
                    arguments[place].detach().clone(memory_format=torch.contiguous_format)
                    for place in passed
                )
                frozen, varying = self._frozen(arguments, passed), (shapes,) if dims else None
                program = torch.export.export(frozen, inputs, dynamic_shapes=varying)
        except Exception as error:  # whatever an operator's tracing raises
            cause = str(error).strip().partition("\n")[0]
            raise TunebookError(f"PyTorch cannot export it: {cause}") from error
        _refuse_randomness(program)
        return program

    def _bounds(self, arguments: Sequence[Any]) -> dict[str, int]:
        bounds = {}
        for name, (place, axis, known) in self._dims.items():
            bound = _FIRST_BOUND
            while bound < arguments[place].shape[axis]:
                bound *= 4
            bounds[name] = known or bound
        return bounds

    def _frozen(self, arguments: Sequence[Any], passed: Sequence[int]) -> Any:
        """Return a module that holds the weights and the numbers, and takes only the inputs."""
        graph, filled = self, list(arguments)
        held = [place for place in self.weights if place not in passed]
        for place in self._numbers:
            if torch.is_tensor(filled[place]):  # the graph asks it for its value
                filled[place] = SimpleNamespace(item=filled[place].item().__float__)

        class Frozen(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *inputs: Any) -> Any:
                given = dict(enumerate(filled)) | dict(zip(passed, inputs, strict=True))
                given |= {place: getattr(self, f"weight{place}") for place in held}
                for place, symbol in graph._sizes.items():
                    holder, axis, _ = graph._dims[symbol]
                    given[place] = given[holder].shape[axis]
                return graph._module(*given.values())

        frozen = Frozen()
        for place in held:
            frozen.register_buffer(f"weight{place}", arguments[place].detach().clone())
        return frozen


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _is_weight(tensor: Any) -> bool:
    """PyTorch marks the parameters and buffers of modules as static."""
    is_static = getattr(tensor, "_dynamo_static_input_type", None) is not None
    return is_static or isinstance(tensor, torch.nn.Parameter)


def _is_table(weight: Any) -> bool:
    return all(user.target is torch.nn.functional.embedding for user in weight.users)


def _upper_bound(size: Any) -> int | None:
    upper = size.node.shape_env.var_to_range[size.node.expr].upper
    return int(upper) if upper.is_Integer and upper < 2**31 else None


def _axis_order(tensor: Any) -> list[int]:
    strides = [getattr(getattr(stride, "node", None), "hint", stride) for stride in tensor.stride()]
    return sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or 0))


def _require_supported(module: Any, arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
    if not outputs or not all(map(torch.is_tensor, outputs)):
        raise TunebookError("it returns something other than tensors")
    if any(output.requires_grad for output in outputs):
        raise TunebookError("it needs gradients. For inference, call it under torch.no_grad().")
    inputs = list(filter(torch.is_tensor, arguments))
    for tensor in (*inputs, *outputs):
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise TunebookError("it has a tensor that is sparse, or is not on the CPU")
        if tensor.dtype not in _DTYPES:
            raise TunebookError(f"it has a tensor of {tensor.dtype}")
    memories = [tensor.untyped_storage() for tensor in (*inputs, *outputs)]
    for place in range(len(inputs), len(memories)):
        if any(memories[place] is other for other in memories[:place]):
            raise TunebookError("it returns a view of an input or of another output")
    for node in module.graph.nodes:
        if node.op == "call_method" and node.target in _LAYOUT_METHODS and node.users:
            raise TunebookError(f"its {node.target}() depends on how tensors lie in memory")
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[0].args[0] == switches[-1].args[0]:
        raise TunebookError("it turns gradients on or off for the code that follows it")


def _refuse_randomness(program: Any) -> None:
    for node in calls(program):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            given = node.normalized_arguments(None, normalize_to_only_use_kwargs=True)
            named = given.kwargs if given else {}
            if named.get("dropout_p", 1) != 0 and named.get("train", named.get("training", True)):
                raise TunebookError(f"it draws random numbers, in {node.target}")
