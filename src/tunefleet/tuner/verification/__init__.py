"""Links the chosen kernels into `model.so`, and checks the whole model on a device.

Read `assembler.py` first. If the model's outputs are wrong, `culprits.py` finds the kernel that is
to blame. Of `tuner`, this package imports `search` and `store`.
"""
