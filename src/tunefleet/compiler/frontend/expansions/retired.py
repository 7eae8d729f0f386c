"""The experimental operators that ONNX dropped, and ONNX Runtime still runs."""

from collections.abc import Callable, Sequence

import numpy as np

from tunefleet.compiler.frontend.expansions.builder import Builder, Call, Rule, Tensor, Value


def _with_factors(form: Callable[[Builder, Tensor, float, float], Tensor]) -> Rule:
    return lambda b, call: [
        form(
            b,
            call.padded(1)[0],
            call.attributes.get("alpha", 1.0),
            call.attributes.get("beta", 0.0),
        )
    ]


def _image_scaler(_: Builder, call: Call) -> Sequence[Value]:
    bias = np.array(call.attributes.get("bias", [0.0])).reshape(-1, 1, 1)
    return [call.padded(1)[0] * call.attributes.get("scale", 1.0) + bias]


def _crop(_: Builder, call: Call) -> Sequence[Value]:
    (image,), (left, top, right, bottom) = call.padded(1), call.attributes["border"]
    rest = image.shape[2] - top - bottom, image.shape[3] - left - right
    height, width = call.attributes.get("scale", rest)
    return [image.part(2, top, top + height).part(3, left, left + width)]


def _mean_variance_norm(b: Builder, call: Call) -> Sequence[Value] | None:
    if call.opset >= 9:
        return None
    (data,), axes = (
        call.padded(1),
        [0, 1, 2, 3] if call.attributes.get("across_channels") else [0, 2, 3],
    )
    if call.attributes.get("normalize_variance", 1):
        return [b.MeanVarianceNormalization(data, axes=axes)]
    return [data - b.ReduceMean(data, axes)]


RULES: dict[str, Rule] = {
    "Affine": _with_factors(lambda _, x, alpha, beta: x * alpha + beta),
    "Crop": _crop,
    "DynamicSlice": lambda b, call: [b.Slice(*call.inputs)],
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _mean_variance_norm,
    "ParametricSoftplus": _with_factors(lambda b, x, alpha, beta: b.Softplus(x * beta) * alpha),
    "Scale": lambda _, call: [call.padded(1)[0] * call.attributes.get("scale", 1.0)],
    "ScaledTanh": _with_factors(lambda b, x, alpha, beta: b.Tanh(x * beta) * alpha),
}
