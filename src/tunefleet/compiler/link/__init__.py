"""Links one kernel for each task, and the model's weights, into model.so.

Read library.py first. memory.py places the tensors in one arena, planning.py lists the kernel calls
that the C runtime makes, and companions.py writes the files that go beside the library.
interface.py describes the inputs and outputs, size_table.py says how their sizes follow, and
data.py writes all that for the C code. The package may import `runtime`, `core`, `passes` and the
modules at the top of `compiler`, and does not use TVM.
"""
