"""A slice of the operator cases that the onnx package generates, with their expected values."""

import importlib
import os
import pkgutil
import warnings

import numpy as np
from onnx import numpy_helper
from onnx.backend.test.case import node as standard
from onnx_support import session

import tunebook

#: ``STANDARD_CASES_EVERY=1`` runs them all, which takes some minutes.
EVERY = int(os.environ.get("STANDARD_CASES_EVERY", 6))
LEFT_OUT = ("_expanded", "training", "_sce", "_nllloss", "adagrad", "adam", "momentum", "_ml_")


def is_plain(value):
    is_array = isinstance(value, np.ndarray | np.generic)
    return is_array and value.dtype.kind in "biuf" and value.dtype.isbuiltin == 1


def as_exported(case):
    """Return the case's inputs, having made its settings constants, as exporters do."""
    graph, inputs = case.model.graph, {}
    for place, (value, given) in enumerate(zip([*graph.input], case.data_sets[0][0], strict=True)):
        array = np.asarray(given)
        is_setting = array.dtype == "int64" or value.name in ("scales", "roi")
        if place and (array.ndim == 0 or (array.ndim == 1 and is_setting)):
            graph.initializer.append(numpy_helper.from_array(array, value.name))
            graph.input.remove(value)
        else:
            inputs[value.name] = array
    return inputs


def agrees(case, outputs):
    expected = list(map(np.asarray, case.data_sets[0][1]))
    slack = 1e-2 if any(array.dtype == "float16" for array in expected) else 1e-5
    return all(
        (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        and np.allclose(got, wanted, max(case.rtol, slack), max(case.atol, slack), equal_nan=True)
        for got, wanted in zip(outputs, expected, strict=True)
    )


def is_settled(case, inputs):
    """Tell whether ONNX Runtime passes the case, which leaves out random and disputed ones."""
    try:
        return agrees(case, session(case.model).run(None, inputs))
    except Exception:  # its errors have no common base
        return False


def generated_cases():
    """Yield the cases of a slice of onnx's modules, each of which makes its own when imported."""
    for module in list(pkgutil.iter_modules(standard.__path__))[::EVERY]:
        before = len(standard._NodeTestCases)
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(f"{standard.__name__}.{module.name}")
        cases = [
            case
            for case in standard._NodeTestCases[before:]
            if not any(word in case.name for word in LEFT_OUT)
            and all(is_plain(value) for values in case.data_sets[0] for value in values)
        ]
        yield from cases[::-EVERY]


def test_no_case_is_wrong_and_few_are_refused():
    right, wrong, refused = [], [], {}
    for case in generated_cases():
        if not is_settled(case, inputs := as_exported(case)):
            continue
        shapes = {name: list(array.shape) for name, array in inputs.items() if array.ndim}
        try:
            compiled = tunebook.compile(case.model, shapes=shapes, check=False, threads=1)
        except tunebook.TunebookError as error:
            refused[case.name] = str(error)
        else:
            (right if agrees(case, compiled(inputs).values()) else wrong).append(case.name)
    assert wrong == []
    assert len(right) >= 25
    assert len(refused) <= len(right) // 12, refused
