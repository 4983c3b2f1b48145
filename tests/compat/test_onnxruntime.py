"""The stand-in, beside ONNX Runtime's own InferenceSession."""

import os
import pty
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnx
import onnxruntime as real
import pytest
from onnx_support import Builder
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf

from tunebook._cache.store import Cache
from tunebook.compat import onnxruntime as ort

CPU = "CPUExecutionProvider"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEBOOK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield Cache()


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    g = Builder()
    ids, x = g.indices("batch", "length", below=50), g.input("batch", 16)
    hidden = g.MatMul(g.Gather(g.weights(50, 16), ids), g.weights(16, 16))
    model = g.model(g.Add(hidden, g.Unsqueeze(x, [1])), g.ArgMax(hidden, axis=-1), g.ReduceSum(x))
    model.graph.input.append(onnx.helper.make_tensor_value_info("c0", 1, [50, 16]))
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, path := tmp_path_factory.mktemp("net") / "net.onnx")
    return path, g.feeds(batch=2, length=5)


@pytest.fixture
def pair(net):
    ours = ort.InferenceSession(net[0], providers=real.get_available_providers())
    assert ours.is_compiled
    return ours, real.InferenceSession(net[0], providers=real.get_available_providers())


def assert_same(ours, theirs):
    assert type(ours) is list
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)
        assert got.flags.writeable


def test_it_describes_a_model_as_onnx_runtime_does(pair, net):
    def facts(session):
        sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        return (
            [[(arg.name, arg.type, arg.shape) for arg in side] for side in sides],
            {name: getattr(meta, name) for name in dir(real.ModelMetadata) if name[0] != "_"},
            (session.get_providers(), session.get_provider_options(), session._model_path),
            session.get_session_options().intra_op_num_threads,
        )

    assert facts(pair[0]) == facts(pair[1])
    assert isinstance(pair[0], real.InferenceSession)
    assert ort.GraphOptimizationLevel is real.GraphOptimizationLevel
    assert pair[0]._real is None


def test_it_answers_as_onnx_runtime_does(pair, net):
    (ours, theirs), feeds = pair, net[1]
    names = [arg.name for arg in theirs.get_outputs()]
    values = {name: real.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    lists = {name: x.tolist() for name, x in feeds.items()}
    empty = {name: x[:0] for name, x in feeds.items()}
    for wanted, given in (None, feeds), (names[::-1], values), ([], lists), (names[:1], empty):
        assert_same(ours.run(wanted, given, ort.RunOptions()), theirs.run(wanted, given))
    assert_same(
        [v.numpy() for v in ours.run_with_ort_values(None, values)], theirs.run(None, feeds)
    )
    done, answers = threading.Event(), []
    ours.run_async(None, feeds, lambda *given: (answers.extend(given), done.set()), "mine")
    assert done.wait(30)
    assert answers[1:] == ["mine", ""]
    assert_same(answers[0], theirs.run(None, feeds))
    assert ours._real is None


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (["nothing"], {}),
        (None, {"x1": None}),
        (None, {"other": np.zeros(1)}),
        (None, {"x1": np.zeros((2, 16))}),
        (None, {"x1": np.zeros(16, "float32")}),
        (None, {"x1": np.zeros((2, 15), "float32")}),
        (None, {"x1": np.zeros((3, 16), "float32")}),
        (None, {"x1": "text"}),
        (None, {"x0": np.full((2, 5), 50)}),
    ],
)
def test_a_mistake_raises_onnx_runtimes_kind_of_error(pair, net, names, changes):
    feeds = {name: x for name, x in (net[1] | changes).items() if x is not None}
    with pytest.raises(Exception) as theirs:  # noqa: PT011 (its errors have no common base)
        pair[1].run(names, feeds)
    with pytest.raises(theirs.type):
        pair[0].run(names, feeds)
    assert_same(pair[0].run(None, net[1]), pair[1].run(None, net[1]))


@pytest.mark.parametrize("change", [{"c0": (50, 16)}, {"x1": (1, 16)}])
def test_a_call_that_only_onnx_runtime_takes_goes_there_with_one_warning(pair, net, change):
    feeds = net[1] | {name: np.ones(shape, "float32") for name, shape in change.items()}
    with pytest.warns(UserWarning, match="leaves some calls of .*net.onnx to ONNX Runtime"):
        assert_same(pair[0].run(None, feeds), pair[1].run(None, feeds))
    assert_same(pair[0].run(None, feeds), pair[1].run(None, feeds))


def test_a_binding_reads_and_fills_the_callers_memory(pair, net):
    (ours, theirs), feeds = pair, {name: x.copy() for name, x in net[1].items()}
    first, second, third = (arg.name for arg in ours.get_outputs())
    binding, place = ort.IOBinding(ours), np.zeros((2, 5, 16), "float32")
    value = ort.OrtValue.ortvalue_from_shape_and_type([2, 5, 1], np.int64)
    binding.bind_input("x0", "cpu", 0, np.int64, (2, 5), feeds["x0"].ctypes.data)
    binding.bind_cpu_input("x1", feeds["x1"])
    binding.bind_output(first, "cpu", 0, onnx.TensorProto.FLOAT, place.shape, place.ctypes.data)
    binding.bind_ortvalue_output(second, value)
    binding.bind_output(third)
    for _ in range(2):
        feeds["x0"] //= 2
        ours.run_with_iobinding(binding)
        wanted = theirs.run(None, feeds)
        assert_same([place, value.numpy(), binding.get_outputs()[2].numpy()], wanted)
        assert_same(binding.copy_outputs_to_cpu(), wanted)
    binding.bind_output(first, "cpu", 0, np.float32, (2, 4, 16), place.ctypes.data)
    with pytest.raises(RuntimeError, match="Error in execution"):
        ours.run_with_iobinding(binding)


def test_bytes_threads_sizes_and_provider_options_are_honoured(net, cache, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_name("absent", 3)
    providers = [(CPU, {"max_error": "1%", "db": tmp_path})]
    with pytest.warns(UserWarning, match="holds no records"):
        session = ort.InferenceSession(net[0].read_bytes(), options, providers)
    assert session._library.threads == 1
    assert session._library._signature.precision.max_error == 0.01
    assert session.get_inputs()[0].shape == [2, "length"]
    assert session._model_path is None
    for wrong in {"max_error": "much"}, {"db": tmp_path / "absent"}:
        with pytest.raises(ValueError, match="the option"):
            ort.InferenceSession(net[0], None, [CPU], [wrong])


def test_weights_that_the_options_replace_are_used(net):
    options, zeros = ort.SessionOptions(), np.zeros((16, 16), "float32")
    options.add_initializer("c1", value := ort.OrtValue.ortvalue_from_numpy(zeros))
    with pytest.warns(UserWarning, match="its options replace some of its weights"):
        session = ort.InferenceSession(net[0], options)
    assert not session.run(None, net[1])[1].any()
    del session, value


def test_a_refused_model_runs_in_onnx_runtime_and_is_not_compiled_again(monkeypatch):
    g = Builder()
    model = g.model(g.Cast(g.input(3), to=onnx.TensorProto.STRING)).SerializeToString()
    feeds = g.feeds()
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            session = ort.InferenceSession(model)
            assert type(session.io_binding()) is real.IOBinding
            (texts,) = session.run(None, feeds)
        (warning,) = caught
        assert "string is not supported" in str(warning.message)
        assert warning.filename == __file__
        assert list(texts) == list(real.InferenceSession(model).run(None, feeds)[0])
        monkeypatch.setattr(sys, "executable", "/no/compiler")


def test_a_bad_file_raises_onnx_runtimes_error(tmp_path):
    from tunebook.compat.onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

    with pytest.raises(NoSuchFile):
        ort.InferenceSession(tmp_path / "net.onnx")
    (tmp_path / "net.onnx").write_bytes(b"no model at all")
    with pytest.raises(InvalidProtobuf):
        ort.InferenceSession(tmp_path / "net.onnx")


WORKER = """
import sys
import tunebook.compat.onnxruntime; tunebook.compat.onnxruntime.install()
import numpy as np
from onnxruntime import InferenceSession
session = InferenceSession(sys.argv[1])
assert session.is_compiled and "tvm" not in sys.modules
print(session.run(None, {"x0": np.ones((1, 64), "float32")})[0].sum())
"""


def test_workers_that_start_at_once_compile_once_and_see_new_external_weights(tmp_path):
    g = Builder()
    model = g.model(g.MatMul(g.input("rows", 64), np.ones((64, 64))))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="weights")
    command = [sys.executable, "-W", "error", "-c", WORKER, tmp_path / "net.onnx"]
    reader, terminal = pty.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": terminal}
    workers = [subprocess.Popen(command, **options) for _ in range(8)]
    assert [float(worker.communicate()[0]) for worker in workers] == [64 * 64] * 8
    assert os.read(reader, 2**16).count(b"tunebook is compiling") == 1
    os.close(reader), os.close(terminal)

    times = (tmp_path / "weights").stat()
    np.full((64, 64), 2, "float32").tofile(tmp_path / "weights")
    os.utime(tmp_path / "weights", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert float(subprocess.check_output(command)) == 2 * 64 * 64


def test_the_check_and_folding_reach_the_real_one_after_install(monkeypatch):
    from tunebook._check import reference
    from tunebook._compiler.frontend.onnx.evaluate import evaluate

    for name in set(ort.__all__) - {"install"}:
        monkeypatch.setattr(real, name, getattr(real, name))  # so that it is put back
    ort.install()
    assert real.InferenceSession is ort.InferenceSession
    monkeypatch.setattr(ort.InferenceSession, "__init__", None)
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    assert evaluate(node, 13, [np.ones(1, "float32")]) == [-1]
    g = Builder()
    run = reference.fastest(g.model(g.Neg(g.input(1))).SerializeToString(), 1)
    assert run({"x0": np.ones(1, "float32")}) == [-1]
