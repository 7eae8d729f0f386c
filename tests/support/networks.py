"""Small models that several tests tune."""

from models import Builder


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
