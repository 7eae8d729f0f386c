"""How far a kernel's or a model's output may lie from the right answer."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from tunefleet.core.quantities import counted
from tunefleet.core.tensors import Array
from tunefleet.runtime.formats.runner import Blob, Output

# Of an output's largest value. Rounding errors grow through a deep model.
_MODEL_TOLERANCE = 2e-4
_HALF_MODEL_TOLERANCE = 1e-2
# A class or a mask that is computed from floats can flip at a near tie.
_FLIPPED_SHARE = 1e-3


def _scale(expected: Array) -> float:
    return float(np.abs(expected[np.isfinite(expected)]).max(initial=0))


def expected_output(
    expected: Array, reduction_length: int, summed_in: DTypeLike = np.float32
) -> Output:
    """A kernel's right answer, with the tolerance within which the runner is to accept it.

    The rounding error of a sum grows as the square root of its length, in whichever order it adds.
    """
    blob = Blob(expected.tobytes())
    if expected.dtype.kind != "f":
        return Output(expected.nbytes, blob)
    root = math.sqrt(reduction_length)
    computed_in = np.promote_types(expected.dtype, summed_in)
    error = float(np.finfo(computed_in).eps) * (32 + 8 * root)
    relative = error + 2 * float(np.finfo(expected.dtype).eps)
    absolute = error * max(_scale(expected), 1 / root) + float(np.finfo(expected.dtype).tiny)
    return Output(expected.nbytes, blob, expected.itemsize * 8, relative, absolute)


def model_disagreement(
    source_dtypes: Mapping[str, set[str]],
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
) -> str | None:
    """What differs between two sets of a model's outputs, if anything does.

    Each output's bound follows from the element types that it is itself computed from.
    """
    for name, wanted in expected.items():
        got, dtypes = actual[name], source_dtypes[name]
        if got.shape != wanted.shape:
            return f"the output {name!r} has the shape {got.shape}, not {wanted.shape}"
        if wanted.dtype.kind == "f":
            tolerance = _HALF_MODEL_TOLERANCE if "float16" in dtypes else _MODEL_TOLERANCE
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            floor = tolerance * _scale(wanted) + 1e-7
            differs, allowed = ~np.isclose(got, wanted, tolerance, floor, equal_nan=True), 0.0
        else:
            from_floats = any(dtype.startswith("float") for dtype in dtypes)
            differs, allowed = got != wanted, _FLIPPED_SHARE * wanted.size * from_floats
        if differs.sum() > allowed:
            return output_disagreement(name, got, wanted, differs)
    return None


def relative_error(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float | None:
    """The largest error in any float output, as a share of that output's largest value."""
    errors = []
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f" and actual[name].shape == wanted.shape and _scale(wanted):
            finite = np.isfinite(wanted)
            gaps = np.abs(actual[name][finite].astype(np.float64) - wanted[finite])
            errors.append(gaps.max() / _scale(wanted))
    return float(f"{max(errors):.2g}") if errors and np.isfinite(errors).all() else None


def output_disagreement(name: str, got: Array, wanted: Array, differs: Array) -> str:
    first = int(np.argmax(differs))
    return (
        f"{differs.sum()} of {counted(wanted.size, 'value')} of the output {name!r} differ; "
        f"the first is {got.flat[first]:.7g}, not {wanted.flat[first]:.7g}"
    )
