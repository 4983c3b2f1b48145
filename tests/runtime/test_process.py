"""A call suits the process around it: its signals, its threads and its memory."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import tvm
from onnx_support import Builder
from tvm_support import run_executable

import tunebook
from tunebook._compiler import planning
from tunebook._runtime.dtypes import code_of
from tunebook._runtime.threads import usable_cores

RNG = np.random.default_rng(0)


def exported(folder, model, **options):
    compiled = tunebook.compile(model, check=False, threads=2, **options)
    compiled.export_library(folder / "net.so")
    return folder / "net.so"


def run_python(script, *arguments):
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.check_output(command, env=env, timeout=300))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.fixture(scope="module")
def counter():
    """Adds 1 to x, as many times as it is told to."""
    g, body = Builder(), Builder(prefix="body_")
    _, go, x = body.input(dtype="int64"), body.input(dtype="bool"), body.input(1)
    step = body.graph(body.Identity(go), body.Add(x, [1.0]))
    model = g.model(g.Loop(g.input(dtype="int64"), True, g.input(1), body=step))
    compiled = tunebook.compile(model, check=False)
    return lambda steps: next(iter(compiled(np.array(steps), np.zeros(1, "float32")).values()))[0]


@pytest.fixture
def signal_soon():
    """Sets a handler, and has it called after a little of this process's processor time."""
    before = signal.getsignal(signal.SIGVTALRM)

    def arm(handler):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)

    yield arm
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def test_ctrl_c_stops_an_endless_loop_and_the_model_still_works(counter, signal_soon):
    assert counter(3) == 3
    signal_soon(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        counter(2**60)
    assert counter(70) == 70


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_handler_may_call_the_model_and_fork_and_the_call_goes_on(counter, signal_soon):
    seen = []

    def handler(*_):
        if (child := os.fork()) == 0:
            os._exit(int(counter(5)))
        seen.extend([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), counter(4)])
        signal_soon(signal.default_int_handler)

    counter(1)
    signal_soon(handler)
    with pytest.raises(KeyboardInterrupt):
        counter(2**60)
    assert seen == [5, 4]


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    g = Builder()
    q, k, v = (g.input(1, 2, length, 64) for length in "mnn")
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
    model = g.model(g.MatMul(g.Softmax(scores, axis=-1), v))
    dims = {"m": (1, 10**6), "n": (1, 10**6)}
    return exported(tmp_path_factory.mktemp("attention"), model, dims=dims)


def test_ctrl_c_stops_one_long_kernel_which_is_right_in_slices(attention, signal_soon):
    model, ended = tunebook.load(attention), []
    q, k = (RNG.random((1, 2, length, 64), "float32") for length in (33001, 20000))
    signal_soon(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        # A signal that waited for the call's end would be raised after this had appended.
        ended.extend(map(model._executable.call, [[q, k, k]], [[code_of(q.dtype)] * 3]))
    assert not ended
    few = k[:, :, :5]
    (found,) = model(q, few, few).values()
    np.testing.assert_allclose(found, softmax(q @ few.swapaxes(2, 3)) @ few, atol=1e-4)


SMALL_STACK = """
import sys, threading
import numpy as np, tunebook

def serve():
    x = np.ones((1, 2, 512, 64), "float32")
    (found,) = tunebook.load(sys.argv[1])(x, x, x).values()
    print(found.mean())

threading.stack_size(128 * 1024)
threading.Thread(target=serve).start()
"""


def test_a_thread_with_a_small_stack_can_load_and_call(attention):
    assert run_python(SMALL_STACK, attention) == pytest.approx(1)


FIRST_CALLER = """
import ctypes, json, os, sys
import numpy as np, psutil, tunebook

libm, cores = ctypes.CDLL("libm.so.6"), os.sched_getaffinity(0)
model, tiny = tunebook.load(sys.argv[1], threads=2), np.full((512, 512), 1e-40, "float32")

def is_right():
    outputs = (next(iter(model(tiny).values())) for _ in range(20))
    return all((found.view("int32") == 2 * tiny.view("int32")).all() for found in outputs)

# MXCSR is the last field of the environment.
standard, flushing = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
libm.fegetenv(standard), libm.fegetenv(flushing)
flushing[7] |= 0x8040
os.sched_setaffinity(0, {min(cores)})
libm.fesetenv(flushing)
facts = [is_right(), not (tiny + tiny).view("int32").any()]
libm.fesetenv(standard)
others = [t.id for t in psutil.Process().threads() if t.id != os.getpid()]
print(json.dumps([*facts, is_right(), [os.sched_getaffinity(t) == cores for t in others]]))
"""


@pytest.mark.skipif(
    (sys.platform, os.uname().machine) != ("linux", "x86_64") or usable_cores() < 2,
    reason="needs a mask of two, and x86's mode register",
)
def test_a_pinned_caller_that_flushes_to_zero_keeps_both_to_itself(tmp_path):
    g = Builder()
    x = g.input(512, 512)
    library = exported(tmp_path, g.model(g.Add(x, x)))
    assert run_python(FIRST_CALLER, library) == [True, True, True, [True]]


@pytest.mark.parametrize("is_planned", [False, True], ids=["new", "planned for the top"])
def test_memory_follows_the_call_and_not_the_top_of_the_range(is_planned, tmp_path, monkeypatch):
    if is_planned:  # as older libraries are
        monkeypatch.setattr(planning, "_MOST_PLANNED_ELEMENTS", 2**99)
    g = Builder()
    x = g.input("n", 4)
    model = g.model(g.Softmax(g.MatMul(x, g.Transpose(x)), axis=-1))
    library = exported(tmp_path, model, dims={"n": (1, 10**6)})
    loaded = tunebook.load(library)
    for n in (2, 300, 2100):  # the last is beyond what is allocated as planned
        x = RNG.random((n, 4), "float32")
        (found,) = loaded(x).values()
        np.testing.assert_allclose(found, softmax(x @ x.T), rtol=1e-4)
        assert loaded._executable.held_bytes() <= 4 * found.nbytes + 2**25
    if not is_planned:
        (found,) = run_executable(tvm.runtime.load_module(str(library)), x[:2])
        np.testing.assert_allclose(found, softmax(x[:2] @ x[:2].T), rtol=1e-4)
