"""I/O binding: inputs and outputs that lie in the caller's memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunebook import _real_onnxruntime as real
from tunebook._runtime.arguments import Array
from tunebook.compat._onnxruntime.feeds import as_value


class IOBinding(real.IOBinding):  # type: ignore[misc]
    def __new__(cls, session: Any) -> Any:
        """A session that ONNX Runtime runs gets ONNX Runtime's binding."""
        is_compiled = getattr(session, "is_compiled", False)
        return super().__new__(cls) if is_compiled else real.IOBinding(session)

    def __init__(self, session: Any) -> None:
        self._input_names = {
            arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        #: An array, or an ``OrtValue``, whose content may change until the call.
        self._inputs: dict[str, Any] = {}
        #: Where each output goes. None leaves that to the session.
        self._places: dict[str, Any] = {}
        self._results: dict[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"Failed to bind input: the model has no input {name}")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._places[name] = None
        elif element_type is None or shape is None:
            raise ValueError("an output with a buffer_ptr needs an element_type and a shape")
        else:
            self._places[name] = _array_at(buffer_ptr, shape, element_type)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._places[name] = ortvalue

    def get_outputs(self) -> list[Any]:
        return [
            place if isinstance(place, real.OrtValue) else as_value(self._result(name))
            for name, place in self._places.items()
        ]

    def get_outputs_as_ortvaluevector(self) -> Any:
        from onnxruntime.capi.onnxruntime_pybind11_state import OrtValueVector

        vector = OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [self._result(name).copy() for name in self._places]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A CPU has nothing to wait for."""

    def _result(self, name: str) -> Array:
        if name not in self._results:
            raise RuntimeError(f"the output {name} has no value until the session has run")
        return self._results[name]

    def _run(self, session: Any, run_options: Any) -> None:
        if not self._places:
            raise RuntimeError("Error in execution: At least one output should be requested.")
        places = {name: _viewed(place) for name, place in self._places.items()}
        try:
            inputs = {name: _viewed(value) for name, value in self._inputs.items()}
            outputs = session._run_into(places, inputs, run_options)
        except Exception as error:  # with a binding, ONNX Runtime raises only this kind
            raise RuntimeError(f"Error in execution: {error}") from error
        for (name, place), output in zip(places.items(), outputs, strict=True):
            if place is not None and (place.shape, place.dtype) != (output.shape, output.dtype):
                raise RuntimeError(
                    f"Error in execution: the output {name} is {output.dtype} of "
                    f"{list(output.shape)}, but is bound to {place.dtype} of {list(place.shape)}"
                )
            if place is not None:
                np.copyto(place, output)  # it does nothing if a kernel wrote there
            self._results[name] = output if place is None else place


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise RuntimeError(f"this session runs on the CPU, and cannot bind {device_type} memory")


def _viewed(value: Any) -> Any:
    if isinstance(value, real.OrtValue):
        return _array_at(value.data_ptr(), value.shape(), value.element_type())
    return value


def _array_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    """``element_type`` is NumPy's, or the number of one of ONNX's."""
    if isinstance(element_type, int):
        import onnx  # slow to import

        element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    dtype, sizes = np.dtype(element_type), tuple(map(int, shape))
    if not (length := math.prod(sizes) * dtype.itemsize):
        return np.empty(sizes, dtype)
    if not address:
        raise RuntimeError("a tensor that is not empty cannot be bound to a null pointer")
    return np.ndarray(sizes, dtype, (ctypes.c_char * length).from_address(address))
