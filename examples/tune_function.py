"""Points tunebook's search at something that is not a TVM kernel: a blocked transpose in NumPy."""

import timeit

import numpy as np

import tunebook

SIZE = 1024
source, result = np.ones((SIZE, SIZE), "float32"), np.empty((SIZE, SIZE), "float32")


def transpose(rows: int, columns: int) -> None:
    for i in range(0, SIZE, rows):
        for j in range(0, SIZE, columns):
            result[j : j + columns, i : i + rows] = source[i : i + rows, j : j + columns].T


def cost(point: dict[str, int]) -> list[float]:
    """Several samples let the search tell a gain from noise."""
    return timeit.repeat(lambda: transpose(**point), number=1, repeat=3)


sizes = [16, 32, 64, 128, 256, 512, 1024]
found = tunebook.search.minimize(cost, {"rows": sizes, "columns": sizes}, trials=20)
print(f"The best block of {found.trials} tried is {found.point}: {found.cost * 1e3:.2f} ms")
