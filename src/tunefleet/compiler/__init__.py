"""Compiles an ONNX model into a library. These are the stages, in order:

    frontend/     reads the ONNX file into a `Graph` (ir.py) in which every shape is known
    passes/       rewrite the graph: folding (BatchNormalization into Conv is in
                  passes/folding.py), the channel-blocked layout, and fusion
    partitioning.py  runs those passes, and cuts the graph into the distinct fused operations,
                  which are the tasks (tasks.py)
    schedules/    has the schedule templates, which tile a task's loops (convolution tiling is in
                  schedules/cpu/conv.py, and for a GPU, in schedules/gpu/)
    codegen/      builds a task by a recipe (recipes.py) into a kernel, with TVM
    link/         plans memory and calls, and links the kernels and the weights into model.so

builder/ runs code generation in worker processes, so that TVM cannot crash or hang a tune.
operators.py classifies ONNX's operators, control.py has the nodes for branches and loops,
quantised_values.py the arithmetic on narrow values, attention.py recognises attention, and
origins.py tracks which ONNX nodes each kernel computes. Which recipe is best is for
`tunefleet.tuner` to find out.

The package may import `runtime`, `net` and `core`. Read ir.py first, and then partitioning.py.
"""
