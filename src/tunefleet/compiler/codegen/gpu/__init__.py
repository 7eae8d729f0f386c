"""Kernels for a GPU. TVM writes OpenCL C for both back ends, and for CUDA clang turns it into PTX.

So the code that runs on a CUDA card is the code that is tested on real OpenCL.
"""
