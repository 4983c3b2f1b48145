"""How a loaded library serves, beside ONNX Runtime: start, call, a busy neighbour, four callers.

    python benches/serving.py [--turn SECONDS] [MODEL.onnx ...]

Each model has its inputs in MODEL.npz, as zoo.py writes them. The default is models.py's MiniLM.
Every engine has its own process, which is paused while another has its turn. "Stock TVM"
is the same library on TVM's virtual machine and pinned thread pool.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import race
from common import THREADS, WORK, row, script, tunebook

ROUNDS = 7
STARTS = {
    "onnxruntime": "import onnxruntime as o; s = o.SessionOptions(); "
    f"s.intra_op_num_threads = {THREADS}; o.InferenceSession(path, s).run(None, inputs)",
    "tunebook": "import tunebook; tunebook.load(path)(inputs)",
}


def ours(path, inputs):
    from tunebook import load

    model = load(path, threads=THREADS)
    return lambda: model(inputs)


ENGINES = {"onnxruntime": race.onnxruntime, "tunebook": ours, "stock": race.library}


def serve(engine, path, inputs, pipe):
    """Answer each request, for some callers and some time, with the mean seconds for a call."""
    call = ENGINES[engine](path, inputs)

    def count_calls(end):
        count = 0
        while not count or time.perf_counter() < end:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(4) as threads:
        while True:
            callers, turn_s = pipe.recv()
            call()
            start = time.perf_counter()
            ends = [start + turn_s] * callers
            calls = sum((threads.map if callers > 1 else map)(count_calls, ends))
            pipe.send((time.perf_counter() - start) / calls)


@contextlib.contextmanager
def engines(model, library):
    """Yield a function that times a rival and us in turns."""
    context, workers = multiprocessing.get_context("spawn"), {}
    inputs = dict(np.load(model.with_suffix(".npz")))

    def turn(engine, callers, turn_s):
        process, pipe = workers[engine]
        os.kill(process.pid, signal.SIGCONT)
        pipe.send((callers, turn_s))
        seconds = pipe.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return seconds

    def compare(rival, callers, turn_s):
        return [[turn(e, callers, turn_s) for e in (rival, "tunebook")] for _ in range(ROUNDS)]

    try:
        for engine in ENGINES:
            path, (pipe, theirs) = model if engine == "onnxruntime" else library, context.Pipe()
            process = context.Process(target=serve, args=(engine, str(path), inputs, theirs))
            process.start()
            theirs.close()
            workers[engine] = process, pipe
            turn(engine, 1, 0)
        yield compare
    finally:
        for process, _ in workers.values():
            process.kill()


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def start_s(engine, path, inputs):
    setup = f"import numpy; path, inputs = {str(path)!r}, dict(numpy.load({str(inputs)!r})); "
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", setup + STARTS[engine]], check=True)
    return time.perf_counter() - start


def report(what, rival, pairs):
    times = (f"{statistics.median(own) * 1e3:.4g} ms" for own in zip(*pairs, strict=True))
    row(what, rival, *times, f"{statistics.median(theirs / us for theirs, us in pairs):.2f}")


def compiled(model):
    inputs, library = np.load(model.with_suffix(".npz")), WORK / f"serving-{model.stem}.so"
    shapes = (f"--shape={name}={'x'.join(map(str, inputs[name].shape))}" for name in inputs)
    tunebook("compile", model, *shapes, "-o", library)
    return library


def chain(operator, count, rows):
    """Write a model that repeats one operator on ``rows`` rows of 16."""
    import onnx

    path, kind = WORK / f"{operator}-{count}-{rows}.onnx", f"float[{rows}, 16]"
    head = f'<ir_version: 8, opset_import: ["": 17]> g ({kind} x0) => ({kind} x{count})'
    nodes = " ".join(f"x{number + 1} = {operator}(x{number})" for number in range(count))
    onnx.save(onnx.parser.parse_model(f"{head} {{ {nodes} }}"), path)
    np.savez(path.with_suffix(".npz"), x0=np.ones((rows, 16), "float32"))
    return path


def minilm():
    if not (path := WORK / "minilm-128.onnx").exists():
        script("models.py", "minilm", path)
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    np.savez(path.with_suffix(".npz"), **inputs)
    return path


def main(models, turn_s):
    WORK.mkdir(exist_ok=True)
    if not models:
        models = [minilm()]
    row("What", "Rival", "Its time", "Ours", "Speed")
    row(*["---"] * 5)
    for what, model in {
        "A call of one operator": chain("Relu", 1, 1),
        "200 tiny kernels": chain("Softmax", 200, 1),
        "200 small kernels, which wake the threads": chain("Softmax", 200, 1024),
    }.items():
        with engines(model, compiled(model)) as compare:
            report(what, "ONNX Runtime", compare("onnxruntime", 1, turn_s / 4))
    for model in models:
        library, name, inputs = compiled(model), model.stem, model.with_suffix(".npz")
        paths = {"onnxruntime": model, "tunebook": library}
        starts = [[start_s(*engine, inputs) for engine in paths.items()] for _ in range(5)]
        report(f"{name}: a new process answers once", "ONNX Runtime", starts)
        with engines(model, library) as compare:
            report(f"{name}: idle machine", "stock TVM", compare("stock", 1, turn_s))
            report(f"{name}: four callers", "ONNX Runtime", compare("onnxruntime", 4, turn_s))
            with busy_process():
                pairs = compare("onnxruntime", 1, turn_s)
            report(f"{name}: beside a busy process", "ONNX Runtime", pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--turn", type=float, default=0.4)
    options = parser.parse_args()
    main(options.models, options.turn)
