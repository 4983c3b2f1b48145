"""Uses tunebook's schedules inside a Relax pipeline of your own: own_pipeline.py DB TRIALS"""

import sys

import numpy as np
import tvm
from tvm import relax

import tunebook

db, trials = sys.argv[1], int(sys.argv[2])
weights = np.random.default_rng(0).normal(size=(256, 512)).astype("float32")
target = tvm.target.Target(
    {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 2}
)


def layer(rows: int) -> tvm.IRModule:
    x, builder = relax.Var("x", relax.TensorType((rows, 256), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.relu(relax.op.matmul(x, relax.const(weights))))
        builder.emit_func_output(y)
    return builder.get()


tunebook.tune(layer(32), db=db, target=target, trials=trials)

# Another batch size was never tuned, and borrows the schedule.
mod = tunebook.prepare(layer(96), target)  # your own graph passes go before this
with target, tunebook.ApplyHistoryBest(db, include_compatible=True):
    mod = relax.transform.MetaScheduleApplyDatabase()(mod)
machine = relax.VirtualMachine(tvm.compile(mod, target), tvm.cpu())

x = np.random.default_rng(1).normal(size=(96, 256)).astype("float32")
found = machine["main"](tvm.runtime.tensor(x)).numpy()
np.testing.assert_allclose(found, np.maximum(x @ weights, 0), atol=1e-3)
print("The result matches NumPy's.")
