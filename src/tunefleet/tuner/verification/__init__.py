"""Links the chosen kernels into `model.so`, and checks the whole model on a device.

Read `assembler.py` first. `answers.py` chooses the samples and judges the model's outputs. If they
are wrong, `culprits.py` finds the kernel that is to blame.

Of `tuner`, this package imports `search` and `store`.
"""
