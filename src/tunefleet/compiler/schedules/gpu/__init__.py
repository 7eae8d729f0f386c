"""Schedule templates for GPUs. Each serves OpenCL and CUDA alike.

Convolutions and matrix multiplications are both treated as a matrix product (`products.py`), which
is divided among blocks and threads (`tiles.py`) and computed through shared memory (`staged.py`)
or through the caches (`direct.py`). It may import the rest of `schedules`, the compiler's IR and
`core`. Read `tiled.py` first.
"""
