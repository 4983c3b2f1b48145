"""A kernel checks its arguments unless they cannot be wrong."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm_support import HOST, relax_model

import tunebook
from tunebook._compiler import argument_checks


def chain(builder, x):
    """Two kernels, each of which reads a view."""
    scores = builder.emit(relax.op.nn.softmax(relax.op.reshape(x, [-1, 4])))
    return [relax.op.sum(relax.op.reshape(scores, [-1, 2]), 1)]


def unchecked(compiled):
    return {var.name_hint for var in argument_checks.needless(compiled.lowered)}


def test_a_strided_input_is_still_refused_in_stock_tvm_and_an_inner_kernel_checks_nothing():
    def outputs(builder, x):
        return [relax.op.sum(relax.op.nn.softmax(x), 1)]

    compiled = tunebook.compile(relax_model(outputs, ([4, 4], "float32")), target=HOST)
    assert unchecked(compiled) == {"sum"}
    code = "".join(part.inspect_source() for part in compiled.mod._collect_dso_modules())
    assert ('c"softmax(' in code, 'c"sum(' in code) == (True, False)  # in errors' texts
    x = np.from_dlpack(tvm.runtime.tensor(np.ones((4, 4), "float32")))
    with pytest.raises(ValueError, match="strides"):
        relax.VirtualMachine(compiled, tvm.cpu())["main"](tvm_ffi.from_dlpack(x.T))


@pytest.mark.parametrize(("rows", "expected"), [(2, {"sum"}), ("n", set())])
def test_a_view_of_an_input_and_a_size_that_varies_are_checked(rows, expected):
    model = relax_model(chain, ([rows, 8], "float32"))
    assert unchecked(tunebook.compile(model, target=HOST)) == expected


def test_a_kernel_that_checks_indices_keeps_doing_so():
    def outputs(builder, x):
        ids = relax.op.argmax(x, 1)
        return [relax.op.take(relax.const(np.ones((2, 3), "float32")), ids, 0)]

    compiled = tunebook.compile(relax_model(outputs, ([1, 4], "float32")), target=HOST)
    with pytest.raises(tunebook.TunebookError, match="out of range"):
        compiled(np.array([[0, 0, 0, 1]], "float32"))
