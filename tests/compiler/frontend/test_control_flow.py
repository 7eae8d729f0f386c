"""Branches, loops and sequences give ONNX Runtime's answers, whichever way the data sends them."""

import numpy as np
import pytest
from support.text_models import compare_on, imported, normal, text_model

from tunefleet import InputError
from tunefleet.measure.models import ModelFailure

pytestmark = pytest.mark.slow

NESTED = """(float[n, 4] x, int64 count, bool flag) => (y, rows, picked) {
    y, rows = Loop(count, "", x) <body = body (int64 i, bool go, h) => (go, next, row) {
        rest = Mod(i, two)
        is_even = Equal(rest, zero)
        next = If(is_even) <
            then_branch = a () => (r) { p = MatMul(h, w)  r = Tanh(p) },
            else_branch = b () => (r) { r = Add(h, x) }>
        row = ReduceSum <keepdims = 0> (next, first)
    }>
    picked = If(flag) <
        then_branch = a () => (r) { r = Concat <axis = 0> (y, x) },
        else_branch = b () => (r) { r = Identity(w) }>
}"""


def test_a_branch_in_a_loop_reads_the_outer_graph(bench, tmp_path):
    path = text_model(tmp_path, NESTED, w=normal(4, 4))
    cases = [
        {"x": normal(rows, 4), "count": np.array(count), "flag": np.array(flag)}
        for rows, count, flag in [(3, 5, True), (1, 1, False), (6, 32, False), (2, 2, True)]
    ]
    run = compare_on(bench, path, cases, {"x": "1..6x4"}, samples=cases[:1])
    y, rows, _ = run(cases[0] | {"count": np.array(0)})
    assert rows.shape == (0, 4) and (y == cases[0]["x"]).all()
    with pytest.raises(ModelFailure, match=r"'rows' needs .* over 32, .* 0 to 32.* --bound rows=N"):
        run(cases[0] | {"count": np.array(33)})


def test_a_loop_swaps_and_grows_its_values_until_its_data_ends_it(bench, tmp_path):
    text = """(float[1] a, float[1] b, float limit) => (x, y, all) {
        starts = Less(a, limit)
        x, y, all = Loop("", starts, a, b, a) <body = body (int64 i, go, p, q, seen)
                => (more, sum, old, longer) {
            sum = Add(p, q)
            old = Reshape(p, last)
            longer = Concat <axis = 0> (seen, q)
            more = Less(sum, limit)
        }>
    }"""
    ones = np.float32([1])
    cases = [{"a": ones, "b": 2 * ones, "limit": np.array(n, "f")} for n in (100, 0, 2, 3000)]
    compare_on(bench, text_model(tmp_path, text), cases, samples=cases[:1])


def test_a_scan_follows_its_axes_and_directions(bench, tmp_path):
    text = """(float[2, t] x, float[2] s) => (total, rows) {
        flipped = Transpose(x)
        total, rows = Scan(s, x, flipped) <num_scan_inputs = 2, scan_input_axes = [1, 0],
                scan_input_directions = [1, 0], scan_output_axes = [1],
                scan_output_directions = [1], body = body (h, a, b) => (next, row) {
            scaled = Mul(h, a)
            next = Add(scaled, b)
            row = Identity(h)
        }>
    }"""
    cases = [{"x": normal(2, length), "s": normal(2)} for length in (1, 2, 9)]
    compare_on(bench, text_model(tmp_path, text), cases, {"x": "2x1..9"})


def test_a_sequence_is_unrolled(bench, tmp_path):
    text = """(float[3, 2] x, int64 at) => (y, z) {
        parts = SplitToSequence <keepdims = 0> (x)
        count = SequenceLength(parts)
        nothing = SequenceEmpty()
        made = Loop(count, yes, nothing) <body = body (int64 i, bool go, s) => (go, more) {
            part = SequenceAt(parts, i)
            sine = Sin(part)
            more = SequenceInsert(s, sine, zero)
        }>
        fewer = SequenceErase(made, one)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (fewer)
        z = SequenceAt(made, at)
    }"""
    cases = [{"x": normal(3, 2), "at": np.array(at)} for at in (0, -1)]
    compare_on(bench, text_model(tmp_path, text), cases)
    endless = text_model(tmp_path, text.replace("Loop(count", "Loop(at"))
    with pytest.raises(InputError, match=r"Loop 'made' .* length is not known until it runs"):
        imported(endless)


def test_a_branch_that_suits_no_size_is_an_error_only_when_taken(bench, tmp_path):
    text = """(float[6] x, int64 rate) => (y) {
        is_high = Equal(rate, three)
        y = If(is_high) <
            then_branch = a () => (r) { r = Relu(x) },
            else_branch = b () => (r) { r = MatMul(x, w) }>
    }"""
    path, inputs = text_model(tmp_path, text, w=normal(4, 6)), {"x": normal(6), "rate": np.array(3)}
    run = bench.compile(imported(path))
    assert (run(inputs)[0] == inputs["x"].clip(0)).all()
    with pytest.raises(ModelFailure, match=r"at If 'y', .*MatMul 'r' cannot take its inputs"):
        run(inputs | {"rate": np.array(2)})
