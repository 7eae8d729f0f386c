"""Small models that several tests tune."""

from models import Builder, decoder


def depthwise_network(path):
    """Inverted residuals with a squeeze-and-excite block. No size divides by any vector."""
    m = Builder()
    x = m.op("HardSwish", m.conv(m.input(1, 3, 45, 37), 3, 13, stride=2))
    y = m.op("Clip", m.conv(x, 13, 35, size=1), 0.0, 6.0)
    y = m.op("Clip", m.conv(y, 35, 35, group=35), 0.0, 6.0)
    x = m.op("Add", x, m.conv(y, 35, 13, size=1))
    x = m.op("Relu", m.conv(x, 13, 13, size=5, stride=2, group=13))
    gate = m.op("Sigmoid", m.conv(m.op("GlobalAveragePool", x), 13, 13, size=1))
    x = m.conv(m.op("Mul", x, gate), 13, 27, size=1)
    return m.save(path, m.classify(x, m.normal(7, 27), m.normal(7)))


def two_layers(path, **options):
    m = Builder()
    hidden = m.op("Relu", m.op("MatMul", m.input(24, 64), m.normal(64, 96, scale=0.1)))
    return m.save(path, m.op("MatMul", hidden, m.normal(96, 40, scale=0.1)), **options)


DECODER_SHAPES = {
    "input_ids": (1, (1, 40)),
    "attention_mask": (1, (1, 40)),
    "past*": (1, 2, (0, 40), 8),
}
DECODER_STATES = {"present.*": "past_key_values.*"}


def small_decoder(path):
    """One layer of GPT-2, with two heads of 8."""
    m = Builder()
    weights = {"wte.weight": m.normal(50, 16), "wpe.weight": m.normal(64, 16)}
    layers = {
        "attn.c_attn": (16, 48),
        "attn.c_proj": (16, 16),
        "mlp.c_fc": (16, 24),
        "mlp.c_proj": (24, 16),
    }
    shapes = {f"h.0.{name}": shape for name, shape in layers.items()}
    for name, shape in (shapes | dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (16,))).items():
        weights |= {
            f"{name}.weight": m.normal(*shape, scale=0.4),
            f"{name}.bias": m.normal(shape[-1]),
        }
    return decoder(path, weights, 2)
