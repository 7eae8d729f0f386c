"""Measures a narrow model's outputs against the float model's."""

import math
from collections.abc import Sequence

import numpy as np

from tunefleet.core.tensors import Array

Results = Sequence[Sequence[Array]]  # by sample, and then by output


def error_between(got: Results, wanted: Results) -> float:
    """Of the worst output: the norm of its errors over all the samples, as a share of its own."""
    by_output = (zip(*each, strict=True) for each in (got, wanted))
    return max(map(_output_error, *by_output))


def _output_error(got: Sequence[Array], wanted: Sequence[Array]) -> float:
    """A value that is no float, or is in an output of another shape, is simply right or wrong."""
    squares, total = 0.0, 0.0
    for ours, right in zip(got, wanted, strict=True):
        finite = np.isfinite(right)
        values = right[finite].astype(np.float64)
        size = float(values @ values) if right.dtype.kind == "f" else max(1, right.size)
        total += size
        if ours.shape != right.shape:
            squares += size
        elif right.dtype.kind == "f":
            squares += float(np.square(ours[finite] - values).sum())
        else:
            squares += float((ours != right).sum()) ** 2 / size
    if not squares:
        return 0
    return math.sqrt(squares / total) if total and math.isfinite(squares) else math.inf


def top_class_agreement(got: Results, wanted: Results) -> tuple[int, int] | None:
    """In how many rows the largest value is at the same place, and how many rows there are.

    None unless the model's only output is a matrix of floats, as a classifier's is.
    """
    pairs = [(ours[0], right[0]) for ours, right in zip(got, wanted, strict=True)]
    for ours, right in pairs:
        is_matrix = right.ndim == 2 and right.shape[1] > 1 and right.dtype.kind == "f"
        if len(wanted[0]) > 1 or not is_matrix or ours.shape != right.shape:
            return None
    same = np.concatenate([ours.argmax(1) == right.argmax(1) for ours, right in pairs])
    return int(same.sum()), len(same)
