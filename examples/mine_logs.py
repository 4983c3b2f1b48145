"""Finds the workloads whose trials failed most, in logs of any format: mine_logs.py PATH..."""

import sys

import numpy as np

import tunebook

records = tunebook.read(*sys.argv[1:])
keys, numbers = np.unique(records.column("workload"), return_inverse=True)
trials, failures = np.bincount(numbers), np.bincount(numbers, records.column("failed"))

for at in np.argsort(-failures)[:10]:
    best = records.best(keys[at])
    found = f"best {best.cost_s * 1e3:.3f} ms at {best.file}:{best.line}" if best else "no success"
    print(f"{failures[at]:.0f} of {trials[at]} failed, {found}: {keys[at]}")
