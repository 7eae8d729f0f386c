"""The parts of tunefleet that people call from their own TVM scripts.

- `kernel.py`: `tune_kernel`, which tunes one TIR function. Read this first. `functions.py` reads
  that function and its arguments.
- `builder.py`, `runner.py`: `Builder` and `Runner`, which plug into MetaSchedule.
  `blocking_pool.py` gives the runner its devices.

These modules run in the script's process, which has TVM loaded. So unlike the rest of `tuner`, they
may import TVM and `compiler/codegen`.
"""
