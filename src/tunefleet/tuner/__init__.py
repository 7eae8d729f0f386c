"""Carries out one tune, from the user's request to the output folder.

Read `tuning.py` first. It takes a tune through these stages:

1. Prepare. It checks the installation, reads the model, connects to the devices and runs the health
   check. The workload (`workloads/`), which is a model or one TIR function, then gives its tasks
   and right answers. Bad input is refused here, before the output folder is touched. With
   `--precision`, the model is first made narrow (`precision/`).
2. Resume. It opens the folder's database (`store/`), and loads the trials of earlier runs.
3. Search (`search/`). It proposes candidates, builds and measures them, and stores each trial,
   until the budget is spent or nothing is left to try.
4. Select (`search/`). It times each task's best kernels again, inside the whole model if it can.
5. Verify (`verification/`). It links `model.so`, runs it on a device and checks its outputs. A
   kernel that makes the model wrong is replaced.
6. Write. It writes the library and its wrappers, times the model (`final_timing.py`), and writes
   the result (`outcome.py`) and the report (`report/`).

Around that:

- `api.py`: `tunefleet.tune`, `build` and `load`. `options.py` checks their settings.
- `sources/`: models from PyTorch and TFLite, as ONNX.
- `building.py`: a library with no search, from what `tuned_schedules.py` reads of a tune.
- `turns.py`: a tune or a build for each of several processors.
- `supervision.py`: the thread that a tune runs on, and its handling of Ctrl-C.
- `tvm_api/`: `Builder`, `Runner` and `tune_kernel`, for people's own TVM scripts.
- `running.py`, `doctor.py`: the work of `tunefleet run` and `tunefleet doctor`.
- `install_check.py`: checks that the pinned packages are the ones installed.

This package may import any other but `fleet` and `cli`. Only `tvm_api/` may load TVM. The rest
leaves that to the build workers.
"""
