"""What benches/logs.py runs in processes of their own: the rivals, and a maker of databases."""

import json
import random
import sys
import time
from pathlib import Path


def orjson_loop(log, output):
    """Keep the best line of each workload and target, as a careful script would."""
    import orjson

    best = {}
    with Path(log).open("rb") as lines:
        for line in lines:
            record = orjson.loads(line)
            if "i" in record:
                task, (costs, error_no, _, _) = record["i"][0], record["r"]
                key = task[0], task[1]
            else:
                key, (costs, error_no, _, _) = orjson.dumps(record["input"]), record["result"]
            if error_no == 0:
                cost = sum(costs) / len(costs)
                if key not in best or cost < best[key][0]:
                    best[key] = cost, line
    Path(output).write_bytes(b"".join(line for _, line in best.values()))


def matmul():
    import tvm
    from tvm import te

    a, b = te.placeholder((128, 768), name="A"), te.placeholder((768, 768), name="B")
    k = te.reduce_axis((0, 768), "k")
    c = te.compute((128, 768), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    return tvm.IRModule({"main": te.create_prim_func([a, b, c])})


def tiled(module, seed):
    """Return a random schedule with the tiling that MetaSchedule gives a matmul on a CPU."""
    from tvm.s_tir import Schedule

    schedule = Schedule(module, seed=seed)
    block = schedule.get_sblock("C")
    i, j, k = (
        schedule.split(loop, schedule.sample_perfect_tile(loop, parts, 64))
        for loop, parts in zip(schedule.get_loops(block), (4, 4, 2), strict=True)
    )
    schedule.reorder(i[0], j[0], i[1], j[1], k[0], i[2], j[2], k[1], i[3], j[3])
    schedule.reverse_compute_at(schedule.cache_write(block, 0, "global"), j[1], True)
    schedule.enter_postproc()
    schedule.parallel(schedule.fuse(i[0], j[0]))
    schedule.vectorize(j[3])
    schedule.decompose_reduction(block, k[0])
    return schedule


def make_database(count, folder):
    """Let stock TVM write ``count`` records: 50 schedules, with made-up times."""
    import tvm
    from tvm.s_tir.meta_schedule.database import JSONDatabase, TuningRecord

    Path(folder).mkdir()
    database, module, rng = JSONDatabase(work_dir=folder), matmul(), random.Random(0)
    workload, target = database.commit_workload(module), tvm.target.Target("llvm")
    traces = [tiled(module, seed).trace for seed in range(1, 51)]
    for _ in range(int(count)):
        record = TuningRecord(rng.choice(traces), workload, [rng.uniform(1e-3, 1e-1)], target, [])
        database.commit_tuning_record(record)


def stock(folder):
    from tvm.s_tir.meta_schedule.database import JSONDatabase

    module, started = matmul(), time.perf_counter()
    database = JSONDatabase(work_dir=folder)
    [best] = database.get_top_k(database.commit_workload(module), 1)
    elapsed_s = time.perf_counter() - started
    print(json.dumps({"cost_s": float(best.run_secs[0]), "open_and_query_s": elapsed_s}))


if __name__ == "__main__":
    {"orjson": orjson_loop, "make": make_database, "stock": stock}[sys.argv[1]](*sys.argv[2:])
