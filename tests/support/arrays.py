import numpy as np


def assert_same_outputs(actual, expected, tolerance=1e-4):
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.kind == "f":
            assert np.isfinite(wanted).all()
            scale = np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(got, wanted)
