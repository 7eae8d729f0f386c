"""What can be tuned: an ONNX model (`model.py`) or a user's TIR function (`function.py`).

`narrowed.py` is a model that `--precision` first makes narrow.

A workload supplies the tasks, their right answers, and the way to link the result. It may import
the rest of `tuner` except `tuning`, and the packages below. Read `base.py` first.
"""
