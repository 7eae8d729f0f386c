"""Each operator that is expanded into others gives ONNX Runtime's answer.

A form is the model's text, its weights, and its inputs. Where an input has a range of sizes, the
form has inputs of several.
"""

import numpy as np
import pytest
from support.text_models import compare_on, normal, text_model

FORMS = {}


def form(name, text, *cases, shapes=None, opset=18, is_usual=False, **weights):
    marks = [pytest.mark.slow] if is_usual else [pytest.mark.slow, pytest.mark.long]
    FORMS[name] = pytest.param(text, cases, shapes, opset, weights, marks=marks, id=name)


def ints(*values):
    return np.array(values, np.int32)


def recurrent(op, attributes, directions=1, is_usual=False):
    gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * 5
    outputs, rest = ("y, hidden, cell", "h, h, p") if op == "LSTM" else ("y, hidden", "h")
    text = f"""(float[t, 3, 4] x, int32[3] lengths, float[{directions}, 3, 5] h) => ({outputs}) {{
        {outputs} = {op} <hidden_size = 5, {attributes}> (x, w, r, b, lengths, {rest})
    }}"""
    cases = [
        {"x": normal(max(lengths), 3, 4), "lengths": ints(*lengths), "h": normal(directions, 3, 5)}
        for lengths in [(7, 7, 7), (1, 1, 1), (2, 6, 0)]
    ]
    sizes = {"w": (gates, 4), "r": (gates, 5), "b": (2 * gates,), "p": (15,)}
    weights = {name: normal(directions, *shape, scale=0.4) for name, shape in sizes.items()}
    form(f"{op} {attributes}", text, *cases, shapes={"x": "1..7x3x4"}, is_usual=is_usual, **weights)


recurrent("LSTM", 'direction = "bidirectional"', 2, is_usual=True)
recurrent("LSTM", "clip = 0.7, input_forget = 1")
recurrent("LSTM", 'activations = ["HardSigmoid", "Softsign", "Elu"], activation_alpha = [0.3, 0.8]')
recurrent("GRU", 'direction = "reverse", linear_before_reset = 1', is_usual=True)
recurrent("GRU", 'direction = "bidirectional", clip = 0.9', 2)
recurrent("RNN", 'direction = "bidirectional", activations = ["Relu", "Tanh"]', 2)

IMAGES = [{"x": normal(2, 4, *size)} for size in [(7, 9), (4, 5)]]
ANY_IMAGE = {"x": "2x4x4..7x5..9"}
for window in [
    "pads = [1, 0, 1, 1], strides = [2, 1], dilations = [1, 2]",
    'auto_pad = "SAME_LOWER", strides = [2, 2], storage_order = 1',
    "ceil_mode = 1, strides = [2, 2]",
]:
    form(
        f"MaxPool {window}",
        f"""(float[2, 4, h, w] x) => (y, at) {{
            y, at = MaxPool <kernel_shape = [3, 2], {window}> (x)
        }}""",
        *({"x": each["x"].round()} for each in IMAGES),
        shapes=ANY_IMAGE,
    )
form(
    "MaxUnpool",
    """(float[2, 4, 4, 6] x) => (y) {
        small, at = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (small, at)
    }""",
    {"x": normal(2, 4, 4, 6)},
)
form(
    "Col2Im",
    """(float[2, 12, 15] x) => (y) {
        y = Col2Im <pads = [1, 0, 0, 1], strides = [2, 1], dilations = [1, 2]> (x, image, block)
    }""",
    {"x": normal(2, 12, 15)},
    image=[6, 6],
    block=[3, 2],
)
form(
    "DeformConv",
    """(float[2, 4, 7, 9] x, float[2, 24, 4, 8] shifts, float[2, 12, 4, 8] mask) => (y) {
        y = DeformConv <group = 2, offset_group = 2, pads = [1, 0, 1, 0], strides = [2, 1]>
            (x, w, shifts, b, mask)
    }""",
    IMAGES[0] | {"shifts": normal(2, 24, 4, 8, scale=3), "mask": normal(2, 12, 4, 8)},
    opset=19,
    w=normal(6, 2, 3, 2),
    b=normal(6),
)
form(
    "STFT",
    "(float[2, n, 1] x) => (y) { y = STFT(x, three, window) }",
    *({"x": normal(2, length, 1)} for length in (10, 51)),
    shapes={"x": "2x10..60x1"},
    window=normal(10),
)
for size, parts, attributes in [
    (12, 1, "onesided = 1"),
    (7, 2, "inverse = 1"),
    (7, 2, "inverse = 1, onesided = 1"),
    (2048, 2, "inverse = 0"),
]:
    form(
        f"DFT {size} {attributes}",
        f"(float[2, {size}, 3, {parts}] x) => (y) {{ y = DFT <{attributes}> (x) }}",
        {"x": normal(2, size, 3, parts)},
    )
form(
    "random",
    """(float[n, 5] x) => (a, b, c, d) {
        a = RandomNormalLike <mean = 2.0, scale = 3.0> (x)
        b = RandomUniform <shape = [9000], low = -1.0> ()
        chances = Sigmoid(x)
        c = Bernoulli(chances)
        d = Multinomial <sample_size = 7> (x)
    }""",
    *({"x": normal(rows, 5)} for rows in (1, 9)),
    shapes={"x": "1..9x5"},
    is_usual=True,
)
for equation in ["bij,jk,k->bki", "...ii,ij,j", "bij,jk,l->lb"]:
    form(
        f"Einsum {equation}",
        f'(float[n, 4, 4] x) => (y) {{ y = Einsum <equation = "{equation}"> (x, w, v) }}',
        *({"x": normal(rows, 4, 4)} for rows in (1, 3)),
        shapes={"x": "1..3x4x4"},
        w=normal(4, 5),
        v=normal(5),
    )
form(
    "further outputs",
    """(float[3, 4, 5] x, int64[4] lengths) => (y, mean, factor, z, mask, turned) {
        y, mean, factor = LayerNormalization <axis = 1> (x, scale)
        z, mask = Dropout(x)
        turned = ReverseSequence(x, lengths)
    }""",
    {"x": normal(3, 4, 5), "lengths": np.array([3, 1, 0, 2])},
    scale=normal(4, 5),
)
form(
    "retired",
    """(float[2, 4, 7, 9] x) => (y, z) {
        a = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]> (x)
        b = Crop <border = [1, 2, 0, 1]> (a)
        c = Affine <alpha = 0.3, beta = -0.5> (b)
        d = ScaledTanh <alpha = 2.0, beta = 0.7> (c)
        e = ParametricSoftplus <alpha = 2.0, beta = 0.7> (d)
        f = Scale <scale = 3.0> (e)
        y = DynamicSlice(f, second, last, third)
        z = MeanVarianceNormalization <across_channels = 1> (x)
    }""",
    IMAGES[0],
    opset=8,
)
form(
    "fused products",
    """(float[2, 4, 7, 9] x) => (y, z, v) {
        y = com.microsoft.FusedConv <activation = "HardSigmoid", activation_params = [0.3, 0.4],
            pads = [1, 1, 1, 1]> (x, w, b)
        z = com.microsoft.FusedMatMul <alpha = 0.5, transA = 1, transBatchA = 1, transBatchB = 1>
            (x, y)
        flat = Flatten <axis = 3> (x)
        v = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.2, transB = 1>
            (flat, u, b)
    }""",
    IMAGES[0],
    w=normal(4, 4, 3, 3, scale=0.2),
    u=normal(4, 9),
    b=normal(4),
)
TOKENS = [normal(2, length, 16) for length in (5, 1)]
form(
    "encoder",
    """(int32[2, n] ids, int32[2, n] mask) => (y, sum) {
        x, ends = com.microsoft.EmbedLayerNormalization(ids, mask, table, table, pair, g, b, mask)
        seen = com.microsoft.Attention <num_heads = 2> (x, w, wide, ends)
        a = com.microsoft.SkipLayerNormalization(seen, x, g, b, g)
        c = com.microsoft.BiasGelu(a, b)
        d = com.microsoft.FastGelu(c, b)
        e = com.microsoft.QuickGelu(d)
        f = com.microsoft.Gelu(e)
        h, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.01>
            (f, a, g, b)
        y = SimplifiedLayerNormalization(h, g)
    }""",
    {"ids": ints([1, 8, 3], [4, 4, 0]), "mask": ints([1, 1, 1], [1, 1, 0])},
    {"ids": ints([2], [5]), "mask": ints([1], [1])},
    shapes={"ids": "2x1..9"},
    is_usual=True,
    table=normal(9, 16),
    pair=normal(2, 16),
    g=normal(16) + 1,
    b=normal(16),
    w=normal(16, 48, scale=0.3),
    wide=normal(48),
)
for name, call in {
    "Attention": """y, z = com.microsoft.Attention <num_heads = 2, unidirectional = 1>
        (x, w, b, mask, past)""",
    "MultiHeadAttention": """k = Gather(past, zero)  v = Gather(past, one)  u = Sin(x)
        y, key, z = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1,
            scale = 0.2> (x, u, x, b, mask, bias, k, v)""",
}.items():
    form(
        name,
        f"(float[2, 5, 16] x, int32[2, 8] mask, float[2, 2, 2, 3, 8] past) => (y, z) {{ {call} }}",
        {
            "x": TOKENS[0],
            "mask": ints([1] * 8, [0, 0, 1, 1, 1, 1, 0, 1]),
            "past": normal(2, 2, 2, 3, 8),
        },
        w=normal(16, 48, scale=0.3),
        b=normal(48),
        bias=normal(1, 2, 5, 8),
    )
for attributes, width in [("interleaved = 1", 4), ("num_heads = 2, rotary_embedding_dim = 4", 2)]:
    form(
        f"RotaryEmbedding {attributes}",
        f"""(float[2, n, 16] x, int64[2, n] at) => (y, z) {{
            y = com.microsoft.RotaryEmbedding <{attributes}> (x, at, cos, sin)
            z = com.microsoft.RotaryEmbedding <{attributes}> (x, third, cos, sin)
        }}""",
        *({"x": x, "at": np.arange(x.size // 16).reshape(2, -1)} for x in TOKENS),
        shapes={"x": "2x1..5x16"},
        cos=normal(12, width),
        sin=normal(12, width, 1)[..., 0],
    )
for attributes in ["do_rotary = 1", "local_window_size = 2, softcap = 3.0, smooth_softmax = 1"]:
    form(
        f"GroupQueryAttention {attributes}",
        f"""(float[2, n, 64] q, float[2, n, 32] k, float[2, 2, p, 16] past,
                int32[2] lasts, int32 total) => (y, keys, values) {{
            v = Sin(k)
            other = Cos(past)
            y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2,
                {attributes}>
                (q, k, v, past, other, lasts, total{", cos, sin" * ("rotary" in attributes)})
        }}""",
        *(
            {"q": normal(2, new, 64), "k": normal(2, new, 32), "past": normal(2, 2, old, 16)}
            | {"lasts": ints(*lasts), "total": np.array(new + old, np.int32)}
            for new, old, lasts in [(5, 0, (4, 4)), (1, 6, (6, 6)), (1, 6, (3, 6))]
        ),
        shapes={"q": "2x1..5x64", "past": "2x2x0..6x16"},
        cos=normal(12, 8),
        sin=normal(12, 8, 1)[..., 0],
    )


@pytest.mark.parametrize(("text", "cases", "shapes", "opset", "weights"), FORMS.values())
def test_it_gives_onnx_runtimes_answer(bench, tmp_path, text, cases, shapes, opset, weights):
    compare_on(bench, text_model(tmp_path, text, opset, **weights), cases, shapes)
