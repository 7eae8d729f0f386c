"""Links one kernel for each task, and the model's weights, into model.so.

Read library.py first. memory.py places the tensors in one arena, planning.py lists the kernel calls
that the C runtime makes, and header.py writes model.h. The package may import `runtime`, `core` and
the modules at the top of `compiler`, and does not use TVM.
"""
