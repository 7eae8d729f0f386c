"""A stock MetaSchedule script, with tunefleet's builder and runner dropped in.

python examples/metaschedule_script.py WORK_DIR [DEVICE_URL]
"""

import sys

from tvm import te
from tvm.s_tir import meta_schedule as ms

import tunefleet

work_dir, *devices = sys.argv[1:]

a, b = te.placeholder((128, 128), name="A"), te.placeholder((128, 128), name="B")
k = te.reduce_axis((0, 128), "k")
c = te.compute((128, 128), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
matmul = te.create_prim_func([a, b, c])

runner = tunefleet.Runner(devices or ["local"])
database = ms.tune_tir(
    matmul,
    runner.target,  # derived from the device; your own target works too
    work_dir,
    max_trials_global=8,
    num_trials_per_iter=4,
    strategy="replay-trace",
    builder=tunefleet.Builder(),
    runner=runner,
)
best = database.get_all_tuning_records()[0]
print(f"Best of {len(database)} trials: {float(best.run_secs[0]) * 1e6:.1f} us")
