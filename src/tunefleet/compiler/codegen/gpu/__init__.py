"""Turns scheduled TIR into a GPU's kernel: code for the driver, and a list of launches.

TVM writes OpenCL C for both back ends, and for CUDA clang turns that into PTX. So the code that
runs on a CUDA card is the code that is tested on real OpenCL.

Read `launches.py` first. It splits a function into launches, and `source.py` writes each as OpenCL
C. `ptx.py` compiles that for CUDA, and `objects.py` packs the result as an object file.
`fallback.py` is the schedule for any operator. The rules on imports are those of `codegen`.
"""
