"""Reads an ONNX file into a `Graph`, or refuses it with a message that says what to do.

Read importing.py first. It drives the others, in this order:

    reading.py      opens the file, and later upgrades its opset
    normalising.py  inlines the model's own functions, and sorts its nodes
    support.py      refuses unsupported operators, all in one message
    shapes.py       fixes the inputs' symbolic dimensions
    rewriting.py    lowers operators to simpler ones, with corrections.py and resizing.py for the
                    forms that TVM lacks or gets wrong

exporting.py goes the other way, from a task to ONNX. The package may import `core` and the modules
at the top of `compiler`, and does not use TVM.
"""
