"""Tunes a matrix product over a template of knobs, and calls the result.

python examples/tune_kernel.py DIR
"""

import sys

import numpy as np
from tvm import te

import tunefleet

N = 256
a, b = te.placeholder((N, N), name="A"), te.placeholder((N, N), name="B")
k = te.reduce_axis((0, N), "k")
c = te.compute((N, N), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")


def tiles(sch, knobs):
    block = sch.get_sblock("C")
    i, j, k = sch.get_loops(block)
    rows, row = sch.split(i, [None, knobs.choice("rows", [1, 2, 4, 8])])
    columns, column = sch.split(j, [None, knobs.choice("columns", [8, 16, 32, 64])])
    sch.reorder(rows, columns, k, row, column)
    sch.parallel(rows)
    sch.unroll(row)
    sch.vectorize(column)
    if knobs.choice("in_registers", [False, True]):
        sch.reverse_compute_at(sch.cache_write(block, 0, "local"), columns)
    sch.decompose_reduction(block, k)


tuned = tunefleet.tune_kernel(
    [a, b, c],
    sys.argv[1],
    space=tiles,  # leave it out for MetaSchedule's automatic space
    search="descent",
    trials=16,
    early_stopping=10,
    callback=lambda trial: print(trial.knobs, trial.outcome, trial.latency_ms),
    progress=False,
)
print(f"Best: {tuned.knobs}, {tuned.latency_ms} ms; untuned, {tuned.untuned_latency_ms} ms")
print(tuned.schedule.trace)

left, right = np.random.default_rng(0).random((2, N, N), np.float32)
product = np.empty((N, N), np.float32)
tuned.kernel(left, right, product)
np.testing.assert_allclose(product, left @ right, rtol=1e-4)
