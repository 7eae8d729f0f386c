"""How far a kernel's or a model's output may lie from the right answer."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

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
# How far rounding may move one result. In float32 that covers a long sum. float16 is only stored.
_NOISE, _HALF_NOISE = 2.0**-19, 2.0**-10
_NOISE_MARGIN = 2
_FLUSHED = 1e-37  # smaller values may become zero


def _scale(expected: Array) -> float:
    return float(np.abs(expected[np.isfinite(expected)]).max(initial=0))


def expected_output(
    expected: Array,
    reduction_length: int,
    summed_in: DTypeLike = np.float32,
    narrowest: str | None = None,
) -> Output:
    """A kernel's right answer, with the tolerance within which the runner is to accept it.

    The rounding error of a sum grows as the square root of its length, in whichever order it adds.
    `narrowest` is a less exact type to which the kernel rounds on its way, if there is one.
    """
    blob = Blob(expected.tobytes())
    if expected.dtype.kind != "f":
        return Output(expected.nbytes, blob)
    root = math.sqrt(reduction_length)
    computed_in = np.promote_types(expected.dtype, summed_in)
    error = float(np.finfo(computed_in).eps) * (32 + 8 * root)
    if narrowest and np.finfo(narrowest).eps > np.finfo(expected.dtype).eps:
        error += 2 * float(np.finfo(narrowest).eps)
    relative = error + 2 * float(np.finfo(expected.dtype).eps)
    absolute = error * max(_scale(expected), 1 / root) + float(np.finfo(expected.dtype).tiny)
    return Output(expected.nbytes, blob, expected.itemsize * 8, relative, absolute)


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in one of a model's outputs. `largest` is the greatest float on its way."""

    share: float
    flipped_share: float
    rounding_noise: float
    largest: float

    @classmethod
    def of(cls, source_dtypes: Collection[str], may_flip: bool = True) -> "Tolerance":
        """It follows from the element types that the output is itself computed from."""
        floats = [dtype for dtype in source_dtypes if dtype.startswith("float")]
        largest = float(np.finfo(min(floats, default="float64")).max)
        if "float16" in floats:
            return cls(_HALF_MODEL_TOLERANCE, _FLIPPED_SHARE * may_flip, _HALF_NOISE, largest)
        return cls(_MODEL_TOLERANCE, _FLIPPED_SHARE * bool(floats and may_flip), _NOISE, largest)

    def differences(self, got: Array, wanted: Array) -> Array:
        """Marks the values that are too far from the wanted ones."""
        if wanted.dtype.kind != "f":
            return np.asarray(got != wanted)
        floor = self.share * _scale(wanted) + max(_FLUSHED, np.spacing(got.dtype.type(0)))
        with np.errstate(all="ignore"):
            wanted = wanted.astype(got.dtype).astype(np.float64)
            is_close = np.isclose(got.astype(np.float64), wanted, self.share, floor, equal_nan=True)
        return np.asarray(~is_close)

    def allows(self, differences: Array, got: Array) -> bool:
        return bool(differences.sum() <= self.flipped_share * got.size * (got.dtype.kind != "f"))

    def is_within_noise(self, got: Array, exact: Array, noisy: Sequence[Array]) -> bool:
        """Whether no more values stray, and no further, than in evaluations with rounding noise."""

        def straying(values: Array) -> tuple[int, float]:
            differs = self.differences(values, exact)
            with np.errstate(all="ignore"):
                gaps = np.abs(values[differs].astype(np.float64) - exact[differs])
            return len(gaps), float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))

        (count, gap), others = straying(got), [straying(each) for each in noisy]
        widest = max((each for _, each in others), default=0)
        return count <= sum(each for each, _ in others) and gap <= _NOISE_MARGIN * widest


def relative_error(pairs: Iterable[tuple[Array, Array]]) -> float | None:
    """The largest error among float outputs, as a share of the right answer's largest value."""
    errors = []
    for got, wanted in pairs:
        if wanted.dtype.kind == "f" and got.shape == wanted.shape and _scale(wanted):
            finite = np.isfinite(wanted)
            gaps = np.abs(got[finite].astype(np.float64) - wanted[finite])
            errors.append(gaps.max() / _scale(wanted))
    return float(f"{max(errors):.2g}") if errors and np.isfinite(errors).all() else None


def output_disagreement(name: str, got: Array, wanted: Array, differs: Array) -> str:
    first = int(np.argmax(differs))
    return (
        f"{differs.sum()} of {counted(wanted.size, 'value')} of the output {name!r} differ; "
        f"the first is {got.flat[first]:.7g}, not {wanted.flat[first]:.7g}"
    )
