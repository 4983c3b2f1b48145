"""Small real models, and ways to run them."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tvm
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper
from tvm import relax
from tvm.s_tir import meta_schedule as ms

from tunebook._cli import main
from tunebook._compiler.frontend.named import named_kernel
from tunebook._dispatch.history import History
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Outcome, Scheduled, Timing
from tunebook._measure.measurer import Measurer
from tunebook._measure.threads import kernel_thread
from tunebook._records.database import Trial
from tunebook._schedules import backends
from tunebook._tuning.run import run_tuning
from tunebook._tuning.settings import Settings
from tunebook._tvm import meta_schedule, targets

HOST = targets.resolve(threads=2)
QUICK = Timing(min_repeat_ms=0.2)
BENCHES = Path(__file__).resolve().parents[1] / "benches"
SHARED = Path(__file__).resolve().parents[2] / "shared"


class Net:
    """Builds an ONNX graph with seeded weights."""

    def __init__(self, **inputs):
        self.rng, self.nodes, self.constants = np.random.default_rng(0), [], []
        self.inputs = [
            helper.make_tensor_value_info(
                name, TensorProto.INT64 if name == "ids" else TensorProto.FLOAT, shape
            )
            for name, shape in inputs.items()
        ]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, low=-0.3, high=0.3):
        return self.constant(self.rng.uniform(low, high, shape).astype("float32"))

    def scalar(self, value):
        return self.constant(np.array(value, "float32"))

    def op(self, kind, *inputs, name=None, **attributes):
        name = name or f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def batch_norm(self, x, channels):
        positive = [self.weights(channels, low=0.5, high=1.5) for _ in range(2)]
        shifts = [self.weights(channels) for _ in range(2)]
        return self.op("BatchNormalization", x, positive[0], *shifts, positive[1])

    def model(self, *outputs):
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def relax_model(build, *inputs):
    """``build(builder, *inputs)`` returns the outputs. A size that is a name is symbolic."""
    names = {size for shape, _ in inputs for size in shape if isinstance(size, str)}
    sizes = {name: tvm.tirx.Var(name, "int64") for name in names}
    params = [
        relax.Var(f"x{number}", relax.TensorType([sizes.get(n, n) for n in shape], dtype))
        for number, (shape, dtype) in enumerate(inputs)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            results = builder.emit_output(relax.Tuple(build(builder, *params)))
        builder.emit_func_output(results)
    return builder.get()


def small_model(path):
    """An image branch and a text branch, with names and an output order that TVM would lose."""
    net = Net(**{"image/0": ["batch", 3, 8, 8], "ids": ["batch", "length"]})
    x = net.op("Conv", "image/0", net.weights(8, 3, 3, 3), net.weights(8), pads=[1] * 4)
    net.op("Relu", x, name="z/features")
    x = net.op("MatMul", net.op("Gather", net.weights(11, 16), "ids"), net.weights(16, 24))
    net.op("Softmax", x, name="a scores")
    onnx.save(net.model("z/features", "a scores"), path)
    rng = np.random.default_rng(0)
    return {"image/0": rng.random((1, 3, 8, 8), "float32"), "ids": rng.integers(0, 11, (1, 6))}


def onnx_outputs(model, feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source).run(None, feeds)


def on_two_threads(function, *arguments):
    """Two threads are what shows a race between parallel jobs."""
    with kernel_thread(2) as thread:
        return thread.submit(function, *arguments).result()


def run_executable(executable, *arrays):
    run = relax.VirtualMachine(executable, tvm.cpu())["main"]
    result = on_two_threads(run, *map(tvm.runtime.tensor, arrays))
    return [t.numpy() for t in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]


class LaterIsFaster(Measurer):
    """Builds for real, but makes up times that fall from each library to the next."""

    def race(self, job, deadline):
        done = Future()
        done.set_result(Outcome([[1 / (1 + int(Path(path).stem))] * 5 for path in job.entrants]))
        return done


def done(value, *reports):
    future = Future()
    future.set_result(Outcome(value, list(reports)))
    return future


class Pretending(LaterIsFaster):
    """Builds nothing, and takes every point for a program of its own."""

    capacity = 4  # whatever the cores

    def make_reference(self, job, deadline):
        return done(None)

    def build(self, job, deadline):
        program = json.dumps([job.sketch and job.sketch.name, job.point])
        return done(
            None, Scheduled([[["GetSBlock", [], [program, "main"], ["b0"]]], []], [], program)
        )


def tune_with(make_measurer, model, db, *, target=HOST, timing=QUICK, progress=None, **options):
    """Tune with the measurer that ``make_measurer(server, timing, target)`` returns."""
    with Forkserver() as server:
        measurer, settings = make_measurer(server, timing, target), Settings(db, **options)
        return run_tuning([model], settings, measurer, time.monotonic(), progress)


def cli(*arguments, env=None, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "tunebook", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def records(db):
    lines = Path(db, "database_tuning_record.json").read_text().splitlines()
    return [json.loads(line)[1] for line in lines]


def notes(db):
    lines = Path(db, "tunebook_notes.jsonl").read_text().splitlines()
    return [fields["notes"] for fields in map(json.loads, lines) if fields["version"] == 1]


def stock_database(db):
    return ms.database.JSONDatabase(work_dir=str(db))


def commit_stock_record(db, mod, seconds, target=HOST, seed=1):
    """Sample one of stock's own sketches and store it with stock's own writer."""
    Path(db).mkdir(exist_ok=True)
    generator = meta_schedule._generator(mod, HOST)
    sch = tvm.s_tir.Schedule(mod, seed=seed)
    sketch = generator.generate_design_space(mod)[-1].trace.simplified(True)
    tvm.s_tir.Trace(sketch.insts, {}).apply_to_schedule(sch, remove_postproc=True)
    sch.enter_postproc()
    assert all(postproc.apply(sch) for postproc in generator.postprocs)
    database = stock_database(db)
    info = ms.arg_info.ArgInfo.from_prim_func(mod["main"])
    record = ms.database.TuningRecord(
        sch.trace, database.commit_workload(mod), [seconds], target, info
    )
    database.commit_tuning_record(record)
    return sch


def commit_tiles(db, mod, seconds, target=HOST, rng=None, **tile):
    """Store our leading sketch's default, with this tile or with any that is allowed."""
    sketch = backends.own_sketches(mod, target)[0]
    point = sketch.model.around(tile) if tile else sketch.guesses()[0]
    for _ in range(50 if rng else 0):
        drawn = {knob: rng.choice(values) for knob, values in sketch.knobs.items()}
        point = drawn if getattr(sketch, "model", sketch).allowed(drawn) else point
    history = History(db, must_exist=False)
    trace = meta_schedule.trace_json(sketch.apply(mod, target, point).trace)
    trial = Trial(trace, (seconds,) if seconds else (), targets.as_json(target), None, None)
    history.database.append(history.add(mod)[0], trial)


def tvm_module(specs):
    """Several kernels as one model."""
    functions = (named_kernel(spec)["main"].without_attr("global_symbol") for spec in specs)
    return tvm.IRModule({f"k{at}": func for at, func in enumerate(functions)})
