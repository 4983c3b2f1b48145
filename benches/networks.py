"""The benchmark models, and how builds of one are checked and timed against one another."""

import os
from dataclasses import dataclass

import numpy as np
import onnxruntime
from common import THREADS, WORK, alternate, fresh, script, tunebook

os.environ["TVM_NUM_THREADS"] = str(THREADS)

import tvm


@dataclass(frozen=True)
class Network:
    name: str
    batch: int = 1
    length: int = 128

    @property
    def path(self):
        path = WORK / f"{self.name}.onnx"
        if not path.exists():
            WORK.mkdir(exist_ok=True)
            script("models.py", self.name, path)
        return path

    @property
    def feeds(self):
        rng, tokens = np.random.default_rng(0), (self.batch, self.length)
        if self.name != "minilm":
            return {"input": rng.normal(size=(self.batch, 3, 224, 224)).astype("float32")}
        mask = np.ones(tokens, "int64")
        mask[:, -self.length // 8 :] = 0
        ids, types = rng.integers(0, 30000, tokens), np.zeros(tokens, "int64")
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}

    @property
    def arguments(self):
        shapes = (f"--shape={key}={'x'.join(map(str, x.shape))}" for key, x in self.feeds.items())
        return [self.path, *shapes]

    def tune(self, label, *options):
        """Tune into a new database, and return its folder and the command's JSON."""
        db = fresh(f"db-{label}-{self.name}-{self.batch}-{self.length}")
        return db, tunebook("tune", *self.arguments, "--db", db, *options)[0]

    def race(self, builds, *, with_onnxruntime=False):
        """Compile with each list of options, check the outputs, and time them in alternation.

        Return each one's median time and speed over the first's, and the largest relative error.
        """
        settings, feeds = onnxruntime.SessionOptions(), self.feeds
        settings.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(self.path, settings)
        expected, error = session.run(None, feeds)[0], 0
        rivals = {"onnxruntime": lambda: session.run(None, feeds)} if with_onnxruntime else {}
        tensors = [tvm.runtime.tensor(array) for array in feeds.values()]
        for kind, options in builds.items():
            library = WORK / f"{self.name}-{self.batch}-{self.length}-{kind}.so"
            tunebook("compile", *self.arguments, *options, "-o", library)
            main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())[
                "main"
            ]
            library.unlink()
            error = max(
                error, np.abs(main(*tensors).numpy() - expected).max() / np.abs(expected).max()
            )
            assert error < 1e-4
            rivals[kind] = lambda main=main: main(*tensors)
        return alternate(rivals, rounds=15, turn_s=0.15), error
