"""Hands tuned schedules to stock TVM as a JSONDatabase, and starts another tune from that.

python examples/exchange_database.py DIR
"""

import sys
from pathlib import Path

import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

import tunefleet

folder = Path(sys.argv[1])
x = te.placeholder((512, 512), name="X")
k = te.reduce_axis((0, 512), "k")
norms = te.create_prim_func([x, te.compute((512,), lambda i: te.sum(x[i, k] * x[i, k], k), "Y")])

tunefleet.tune_kernel(norms, folder / "first", trials=6, export_database=folder / "database")

database = ms.database.JSONDatabase(work_dir=str(folder / "database"))
target = database.get_all_tuning_records()[0].target
schedule = ms.tir_integration.compile_tir(database, norms, target)
tvm.compile(schedule.mod, target)
print(f"Stock TVM applied {len(schedule.trace.insts)} steps")

tunefleet.tune_kernel(norms, folder / "second", trials=8, import_database=folder / "database")
