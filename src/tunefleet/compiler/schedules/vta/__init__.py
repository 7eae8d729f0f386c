"""The schedule template for VTA, the FPGA accelerator.

    product.py    the template, and the CPU's part of each kernel. Read this first
    tiling.py     the sizes that follow from the knobs, whether they fit, and their cost
    stream.py     the instructions and micro-ops
    tokens.py     the tokens that order VTA's three units

As with the other templates, importing these must not load TVM.
"""
