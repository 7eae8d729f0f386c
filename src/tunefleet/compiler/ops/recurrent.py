"""LSTM, GRU and RNN: one matrix product over all steps of the input, and then a loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tunefleet.compiler.graph.errors import MisfitError, UnsupportedError
from tunefleet.compiler.graph.operators import NO_EFFECT, OneOf, Op, register
from tunefleet.compiler.graph.values import Call, Tensor, Value
from tunefleet.compiler.ops.common.importing import Importer
from tunefleet.compiler.ops.common.index_checks import check_within
from tunefleet.compiler.ops.common.loops import Trip, scan
from tunefleet.compiler.ops.quantised import dynamic_product

Activation = Callable[[Tensor], Tensor]

_QUANTISED = "com.microsoft.DynamicQuantizeLSTM"  # whose weights are transposed, and have scales
_DEFAULT_ACTIVATIONS = {
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "RNN": ["Tanh"],
}
# Each one's operator and parameters, with the values that ONNX Runtime takes for missing ones.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    **{op.lower(): (op, {}) for op in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    "affine": ("Affine", {"alpha": 0.0, "beta": 0.0}),
    "elu": ("Elu", {"alpha": 1.0}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": ("LeakyRelu", {"alpha": 0.01}),
    "scaledtanh": ("ScaledTanh", {"alpha": 0.0, "beta": 0.0}),
    "thresholdedrelu": ("ThresholdedRelu", {"alpha": 1.0}),
}


@dataclass(frozen=True)
class _Cell:
    """One direction's step. Each method takes the states, and the input's share of the gates."""

    call: Call
    weights: Tensor  # [state, gates]
    multiply: Activation  # by those
    activations: Sequence[Activation]
    clip: Activation
    late_bias: Tensor | None = None  # the part of a GRU's that its reset gate scales
    peepholes: Sequence[Tensor] = ()

    def rnn(self, states: Sequence[Tensor], given: Tensor) -> list[Tensor]:
        return [self.activations[0](self.clip(self.multiply(states[0]) + given))]

    def lstm(self, states: Sequence[Tensor], given: Tensor) -> list[Tensor]:
        (hidden, cell), (gate, inner, outer) = states, self.activations
        enter, leave, forget, new = self._lstm_gates(self.multiply(hidden), given)
        if self.peepholes:
            enter, forget = enter + self.peepholes[0] * cell, forget + self.peepholes[2] * cell
        enter = gate(self.clip(enter))
        forget = 1 - enter if self.call["input_forget"] else gate(self.clip(forget))
        cell = forget * cell + enter * inner(self.clip(new))
        if self.peepholes:
            leave = leave + self.peepholes[1] * cell
        return [gate(self.clip(leave)) * outer(cell), cell]

    def _lstm_gates(self, own: Tensor, given: Tensor) -> Sequence[Tensor]:
        """One row's gates run on one core, so to add `given` there spares the others fetching it.

        With clipping or peepholes the gates' kernel is full, and the product's epilogue adds it.
        """
        if own.shape[0] != 1 or self.call["clip"] or self.peepholes:
            return (own + given).parts(1, 4)
        return [a + b for a, b in zip(own.parts(1, 4), given.parts(1, 4), strict=True)]

    def gru(self, states: Sequence[Tensor], given: Tensor) -> list[Tensor]:
        (hidden,), (gate, inner), size = states, self.activations, self.weights.shape[0]
        *gates, new = given.parts(1, 3)
        if self.call["linear_before_reset"]:
            *own, late = self.multiply(hidden).parts(1, 3)
            update, reset = (gate(self.clip(a + b)) for a, b in zip(gates, own, strict=True))
            new += reset * (late + self.late_bias if self.late_bias else late)
        else:
            own = (hidden @ self.weights.part(1, 0, 2 * size)).parts(1, 2)
            update, reset = (gate(self.clip(a + b)) for a, b in zip(gates, own, strict=True))
            new = (reset * hidden) @ self.weights.part(1, 2 * size, 3 * size) + new
        new = inner(self.clip(new))
        return [new + update * (hidden - new)]


def _kind(call: Call) -> str:
    return "LSTM" if call.op == _QUANTISED else call.op


def _product(call: Call, side: int, position: int) -> tuple[Tensor, Activation]:
    """One direction's weights at that input, as [terms, gates], and what multiplies by them."""
    inputs = call.padded(12)
    weights = inputs[position].at(0, side)
    if call.op != _QUANTISED:
        weights = weights.transpose(1, 0)
        return weights, lambda rows: rows @ weights
    scale, zero = (each.at(0, side) for each in inputs[6 + 2 * position :][:2])
    return weights, partial(dynamic_product, right=(weights, scale, zero))


def _recurrent(b: Importer, call: Call) -> Sequence[Value]:
    terms = 1 if call.op == _QUANTISED else 2
    data, weights, recurrent, _, lengths, *initial = call.padded(7 if _kind(call) == "LSTM" else 6)
    if data.rank != 3 or data.shape[-1] != weights.shape[terms]:
        raise MisfitError(b.subject, call.shapes[:2], "they do not match")
    (steps, batch, _), directions, size = data.shape, recurrent.shape[0], recurrent.shape[terms]
    initial = [each or b.full((directions, batch, size), 0, data.dtype) for each in initial]
    if lengths and lengths.values is not None and all(n == steps for n in lengths.setting()):
        lengths = None
    if lengths:
        check_within(b, lengths, (0, steps), noun="length")
    mask = lengths and b.arange(steps, 2) < lengths.cast("int64").reshape(batch, 1)
    activations = _activations(b, call, directions)
    sides = []
    for side in range(directions):
        first = [each.at(0, side).reshape(batch, size) for each in initial]
        sides.append(_direction(b, call, side, data, first, mask, activations))
    *finals, outputs = zip(*sides, strict=True)
    states = list(map(b.stack, finals))
    if lengths:  # as in ONNX Runtime, an empty sequence leaves zeros
        states = [b.Where(lengths.reshape(batch, 1) > 0, each, 0) for each in states]
    return [b.stack(outputs, 1), *states]


def _direction(
    b: Importer,
    call: Call,
    side: int,
    data: Tensor,
    initial: list[Tensor],
    mask: Tensor | None,
    activations: Iterator[Activation],
) -> list[Tensor]:
    """The last states, and then the first of the states at every step."""
    op, attributes, inputs = _kind(call), call.attributes, call.padded(8)
    biases, peepholes = (x and x.at(0, side) for x in (inputs[3], inputs[7]))
    (_, project), (recurrent, multiply) = (_product(call, side, at) for at in (1, 2))
    (steps, batch, width), (size, gates) = data.shape, recurrent.shape
    given, late_bias = project(data.reshape(steps * batch, width)), None
    if biases:
        first, second = biases.parts(0, 2)
        if attributes.get("linear_before_reset"):
            late_bias = second.part(0, 2 * size, gates)
            second = b.Pad(second.part(0, 0, 2 * size), [0, size])
        given += first + second
    limit = attributes.get("clip")
    functions = [next(activations) for _ in _DEFAULT_ACTIVATIONS[op]]
    clip = (lambda x: b.Clip(x, -limit, limit)) if limit else (lambda x: x)
    by_gate = peepholes.parts(0, 3) if peepholes else ()
    cell = _Cell(call, recurrent, multiply, functions, clip, late_bias, by_gate)

    def step(states: Sequence[Tensor], rows: list[Tensor]) -> Trip:
        new = getattr(cell, op.lower())(states, rows[0])
        if not mask:
            return Trip(new, new[:1])
        kept = [b.Where(rows[1], *pair) for pair in zip(new, states, strict=True)]
        return Trip(kept, [b.Where(rows[1], kept[0], 0)])

    is_reversed = side == 1 or attributes.get("direction") == "reverse"
    sequences = filter(None, (given.reshape(steps, batch, gates), mask))
    *finals, outputs = scan(b, initial, [(each, is_reversed) for each in sequences], step)
    return [*finals, outputs.flip(0) if is_reversed else outputs]


def _activations(b: Importer, call: Call, directions: int) -> Iterator[Activation]:
    given = {name: iter(call[f"activation_{name}"] or ()) for name in ("alpha", "beta")}
    names = call["activations"] or _DEFAULT_ACTIVATIONS[_kind(call)]
    for name in names * directions:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation {name!r} is unknown")
        op, defaults = _ACTIVATIONS[name.lower()]
        yield partial(b.emit, op, **{key: next(given[key], x) for key, x in defaults.items()})


_USUAL = {
    **dict.fromkeys(("activation_alpha", "activation_beta", "activations", "clip")),
    "direction": OneOf("forward", "reverse", "bidirectional"),
    "hidden_size": NO_EFFECT,  # The weights say the same.
    "layout": OneOf(0),  # ONNX Runtime cannot run one whose batch comes first.
}

register(
    Op("RNN", attributes=_USUAL, expand=_recurrent),
    Op("GRU", attributes={**_USUAL, "linear_before_reset": 0}, expand=_recurrent),
    Op("LSTM", attributes={**_USUAL, "input_forget": 0}, expand=_recurrent),
    Op(_QUANTISED, attributes={**_USUAL, "input_forget": 0}, expand=_recurrent),
)
