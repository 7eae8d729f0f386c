"""What is folded, joined or fused takes no kernel of its own, and changes no answer."""

import numpy as np
import pytest
from models import Builder
from support.arrays import assert_same_outputs


def kernels_of(bench, m, tmp_path, *outputs):
    path = m.save(tmp_path / "m.onnx", *outputs)
    assert_same_outputs(*bench.compare(path))
    steps = bench.model(path).steps
    return [" ".join(node.op for node in step.task.graph.nodes) for step in steps if step.task]


def batch_norm(m, x, channels):
    scale, bias, mean = (m.normal(channels) for _ in range(3))
    return m.op("BatchNormalization", x, scale, bias, mean, np.abs(m.normal(channels)) + 1)


def test_padding_and_batch_normalisation_fold_into_a_convolution(bench, tmp_path):
    m = Builder()
    x = m.op("Pad", m.input(1, 3, 9, 8), [0, 0, 1, 0, 0, 0, 2, 3])
    y = m.op("Relu", batch_norm(m, m.conv(x, 3, 16), 16))
    assert kernels_of(bench, m, tmp_path, y) == ["BlockedConv Add Relu", "Transpose"]


def test_what_others_read_or_is_not_by_channel_is_not_folded(bench, tmp_path):
    m = Builder()
    x = m.input(1, 3, 16, 16)
    shared = m.conv(m.op("Pad", x, [0, 0, 1, 0, 0, 0, 0, 0], 0.5), 3, 16)
    by_column = m.op("Mul", m.conv(m.op("Pad", x, [0, 0, 1, 0, 0, 0, -1, 0]), 3, 16), m.normal(16))
    kernels = kernels_of(bench, m, tmp_path, shared, batch_norm(m, shared, 16), by_column)
    assert kernels.count("Pad") == 2
    assert "BlockedConv Add Mul" in kernels


def test_attention_for_one_query_transposes_nothing(bench, tmp_path):
    m = Builder()
    queries, keys, values = (m.input(1, count, 3, 8) for count in (1, 10, 10))
    queries, values = (m.op("Transpose", x, perm=[0, 2, 1, 3]) for x in (queries, values))
    scores = m.op("Softmax", m.op("MatMul", queries, m.op("Transpose", keys, perm=[0, 2, 3, 1])))
    merged = m.op("Transpose", m.op("MatMul", scores, values), perm=[0, 2, 1, 3])
    assert kernels_of(bench, m, tmp_path, merged) == ["Transpose MatMul Softmax MatMul"]


def test_normalisations_that_were_exported_in_steps_are_one_kernel(bench, tmp_path):
    m = Builder()
    x = m.input(2, 5, 37)

    def scaled(values):
        power = m.op("ReduceMean", m.op("Pow", values, 2.0), axes=[-1])
        return m.op(
            "Mul", m.op("Div", values, m.op("Sqrt", m.op("Add", power, 1e-5))), m.normal(37)
        )

    layer, root_mean_square = scaled(m.op("Sub", x, m.op("ReduceMean", x, axes=[2]))), scaled(x)
    assert kernels_of(bench, m, tmp_path, layer, root_mean_square) == [
        "ReduceMean Sub Mul ReduceMean Add Sqrt Div Mul",
        "Mul ReduceMean Add Sqrt Div Mul",
    ]


@pytest.mark.parametrize(("batch", "copies"), [(1, 1), (2, 3)])
def test_channels_are_computed_side_by_side(bench, tmp_path, batch, copies):
    m = Builder()
    first = m.conv(m.input(batch, 3, 6, 5), 3, 16)
    both = m.op("Concat", first, m.conv(first, 16, 32), axis=1)
    nested = m.op("Concat", both, m.conv(both, 48, 5), axis=1)
    again = m.op("Concat", m.conv(nested, 53, 16), first, axis=1)
    kernels = kernels_of(bench, m, tmp_path, m.conv(again, 32, 3), both)
    assert sum("Concat" in kernel for kernel in kernels) == copies


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ((2, 2), {"strides": [2, 2]}),
        ((4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        ((3, 2), {"strides": [2, 3], "pads": [1, 0, 0, 1], "output_padding": [1, 2]}),
        ((3, 3), {"pads": [2, 0, 1, 2]}),
    ],
)
def test_a_transposed_convolution_is_a_convolution(bench, tmp_path, taps, attributes):
    m = Builder()
    y = m.op(
        "ConvTranspose", m.input(2, 19, 5, 4), m.normal(19, 7, *taps), m.normal(7), **attributes
    )
    assert "BlockedConv Add" in kernels_of(bench, m, tmp_path, y)


@pytest.mark.parametrize(
    "batch, attributes, product",
    [(1, {}, "MatMul"), (3, {}, "MatMul Add"), (1, {"clip": 0.7}, "MatMul Add")],
)
def test_an_lstm_takes_three_kernels_a_step(bench, tmp_path, batch, attributes, product):
    m = Builder()
    weights = m.normal(1, 64, 8, scale=0.3), m.normal(1, 64, 16, scale=0.3)
    y = m.op("LSTM", m.input(5, batch, 8), *weights, hidden_size=16, **attributes)
    over_all_steps, *step = kernels_of(bench, m, tmp_path, y)
    assert (over_all_steps, step[0], len(step)) == ("MatMul", product, 3)
