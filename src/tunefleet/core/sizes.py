"""Sizes that vary: expressions over the dimensions that the user gave as ranges.

A `Size` stands wherever an int does. Arithmetic on it gives another, or an int if the result is the
same for all inputs. `==` says whether two are always equal. `<` and the like answer only if they
can answer for all inputs, and otherwise raise `VaryingSizeError`. So code that was written for ints
is either right for every size, or fails aloud.

No algebra decides these questions. Each expression is evaluated at some thousands of allowed
points, which include the corners and every value of each range that is not longer than that.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import add, floordiv, ge, gt, le, lt, mod, mul, sub
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunefleet.core.errors import InputError

# An int, ("symbol", number), or (operator, left, right).
Expression = Any
Point = tuple[int, ...]  # a value for each symbol
Values = NDArray[np.int64]

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}
_PROBES, _MOST_CORNERS, _MOST_CACHED = 8192, 1024, 512
UNBOUNDED = 1 << 62


class VaryingSizeError(InputError):
    """Code asked a `Size` for one value or one answer, where it has several."""


class UnsuitedError(InputError):
    """The model, or one branch of it, can run at none of the sizes."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"no size that was given suits the model: {reason}")
        self.reason = reason


class Symbol(NamedTuple):
    """A dimension of one of the model's inputs, which ranges from `low` to `high`."""

    input: str
    axis: int
    low: int
    high: int

    def __str__(self) -> str:
        return f"dimension {self.axis} of the input {self.input!r}"


class Condition(NamedTuple):
    """What the model requires of its sizes: `low <= value <= high`. `reason` tells the user why."""

    value: Expression
    low: Expression
    high: Expression
    reason: str

    @property
    def symbols(self) -> set[int]:
        return symbols_in(("+", self.value, ("+", self.low, self.high)))

    @property
    def definition(self) -> tuple[int, Expression] | None:
        """If it says that a symbol equals an expression of others: its number, and that."""
        if isinstance(self.value, int) or self.value[0] != "symbol" or self.low != self.high:
            return None
        return None if self.value[1] in symbols_in(self.low) else (self.value[1], self.low)


class SizeSpace:
    """A model's symbols, and the conditions that say which of their values it allows."""

    probes: Values  # allowed points, one in each column
    domains: list[Values]  # for each symbol, the values that no condition on it alone rules out
    _cached: dict[Expression, Values]
    _first: dict[bytes, Expression]  # by a digest of its values

    def __init__(
        self, symbols: Sequence[Symbol] = (), conditions: Sequence[Condition] = ()
    ) -> None:
        self.symbols, self.conditions = tuple(symbols), tuple(conditions)
        self.tuning_points: tuple[Point, ...] = ((),)  # the smallest first
        self._draw_probes()

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_space, (type(self), self.symbols, self.conditions, self.tuning_points)

    @property
    def dependent_symbols(self) -> set[int]:
        """Those that a condition makes equal to an expression of others."""
        return {each.definition[0] for each in self.conditions if each.definition}

    def symbol(self, number: int) -> int:
        return self.size(("symbol", number))

    def size(self, expression: Expression) -> int:
        """Expressions with the same values all become the first of them."""
        values = self.values(expression)
        if (values == values[0]).all():
            return int(values[0])
        digest = hashlib.blake2b(values.tobytes(), digest_size=16).digest()
        return Size(self, self._first.setdefault(digest, expression))

    def values(self, expression: Expression) -> Values:
        if isinstance(expression, int):
            return np.array([expression])
        if (values := self._cached.get(expression)) is None:
            operator, *operands = expression
            if operator == "symbol":
                return self._row(operands[0])
            with np.errstate(all="ignore"):
                values = OPERATORS[operator](*map(self.values, operands))
            if len(self._cached) > _MOST_CACHED:
                self._cached = {}
            self._cached[expression] = values
        return values

    def completed(self, point: Point) -> Point:
        """A value for every symbol, from one for each of the inputs' symbols."""
        return point

    def allows(self, point: Point) -> bool:
        in_range = all(s.low <= at <= s.high for s, at in zip(self.symbols, point, strict=True))
        return in_range and all(holds(condition, point) for condition in self.conditions)

    def require(self, value: int, low: int, high: int, reason: str) -> None:
        """From now on, only sizes with `low <= value <= high` are allowed."""
        condition = Condition(expression_of(value), expression_of(low), expression_of(high), reason)
        if holds(condition, self.probes).all():
            return
        self.conditions += (condition,)
        self._draw_probes()

    def bounds(self, expression: Expression) -> tuple[int, int]:
        """Limits that hold for certain, though with several symbols they may not be reached."""
        used = symbols_in(expression)
        if len(used) < 2:
            values = evaluate(expression, {number: self._domain(number) for number in used})
            return int(np.min(values)), int(np.max(values))
        operator, (a, b), (c, d) = expression[0], *map(self.bounds, expression[1:])
        if operator == "%":
            return 0, d - 1
        c = max(c, 1) if operator == "//" else c
        exact = np.array([a, b], object)[:, None], np.array([c, d], object)
        corners = OPERATORS[operator](*exact)
        return int(corners.min()), int(corners.max())

    def _row(self, number: int) -> Values:
        return np.asarray(self.probes[number])

    def _domain(self, number: int) -> Values:
        return self.domains[number]

    def _draw_probes(self) -> None:
        self._cached, self._first = {}, {}
        self.domains = [np.arange(each.low, each.high + 1) for each in self.symbols]
        shared = []
        for condition in self.conditions:
            if len(used := condition.symbols) == 1:
                (number,) = used
                self.domains[number] = self.domains[number][holds(condition, self.domains)]
                self._refuse_if_empty(self.domains[number], condition)
            else:
                shared.append(condition)
        self.probes = _spread_over(self.domains)
        for condition in shared:  # Points would seldom meet an equation by chance.
            if defined := condition.definition:
                self.probes[defined[0]] = evaluate(defined[1], self.probes)
        is_allowed = np.ones(self.probes.shape[1], bool)
        for row, domain in zip(self.probes, self.domains, strict=True):
            is_allowed &= np.isin(row, domain)
        for condition in shared:
            is_allowed &= holds(condition, self.probes)
            self._refuse_if_empty(is_allowed.nonzero()[0], condition)
        self.probes = np.ascontiguousarray(self.probes[:, is_allowed])
        for number in range(len(self.symbols)):
            self.symbol(number)

    def _refuse_if_empty(self, allowed: Values, condition: Condition) -> None:
        if not allowed.size:
            raise UnsuitedError(condition.reason)


@lru_cache(maxsize=64)
def shared_space(
    kind: type[SizeSpace],
    symbols: tuple[Symbol, ...],
    conditions: tuple[Condition, ...],
    points: tuple[Point, ...],
) -> Any:
    """Tasks with the same ranges share one space, as drawing its probes takes time."""
    space = kind(symbols, conditions)
    space.tuning_points = points
    return space


def _spread_over(domains: Sequence[Values]) -> Values:
    """The corners, and then each domain's values in a random order, over and over."""
    if not domains:
        return np.zeros((0, 1), np.int64)
    random = np.random.default_rng(0)
    ends = (np.unique(domain[[0, 1 % len(domain), -2 % len(domain), -1]]) for domain in domains)
    corners = [*itertools.islice(itertools.product(*ends), _MOST_CORNERS), [d[-1] for d in domains]]
    rows = []
    for domain in domains:
        few = np.append(domain[:64], random.choice(domain, _PROBES))  # the least are special
        row = np.resize(domain if len(domain) <= _PROBES else few, _PROBES)
        rows.append(random.permutation(row))
    return np.concatenate([np.array(corners).T, rows], axis=1)


def holds(condition: Condition, point: Any) -> Any:
    value, low, high = (evaluate(part, point) for part in condition[:3])
    return np.asarray((low <= value) & (value <= high))


def evaluate(expression: Expression, point: Any) -> Any:
    """`point` has a value, or an array of values, for each symbol."""
    if isinstance(expression, int):
        return expression
    if expression[0] == "symbol":
        return point[expression[1]]
    with np.errstate(all="ignore"):
        return OPERATORS[expression[0]](*(evaluate(each, point) for each in expression[1:]))


def symbols_in(expression: Expression) -> set[int]:
    if isinstance(expression, int):
        return set()
    return (
        {expression[1]}
        if expression[0] == "symbol"
        else set().union(*map(symbols_in, expression[1:]))
    )


def _arithmetic(name: str, function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    order = -1 if is_reflected else 1

    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, int | np.integer | Size):
            return self.space.size((name, *(self.expression, expression_of(other))[::order]))
        return function(*(Size.to_tir(self), other)[::order]) if _is_tir(other) else NotImplemented

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | np.integer | Size):
            return compare(Size.to_tir(self), other) if _is_tir(other) else NotImplemented
        if (answer := decide(compare, self, other)) is None:
            raise VaryingSizeError(f"it cannot be compiled for a size that varies over {self}")
        return answer

    return method


def _is_tir(value: Any) -> bool:
    return type(value).__module__.startswith("tvm.")


class Size(int if TYPE_CHECKING else object):  # type: ignore[misc]
    """See the module's description. It is no real int, which Python would use without asking."""

    # While TIR is being written, this gives the variable that holds a size at run time.
    to_tir: ClassVar[Callable[["Size"], Any]]

    def __init__(self, space: SizeSpace, expression: Expression) -> None:
        self.space, self.expression = space, expression

    __add__, __radd__ = _arithmetic("+", add), _arithmetic("+", add, True)
    __sub__, __rsub__ = _arithmetic("-", sub), _arithmetic("-", sub, True)
    __mul__, __rmul__ = _arithmetic("*", mul), _arithmetic("*", mul, True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", floordiv), _arithmetic("//", floordiv, True)
    __mod__, __rmod__ = _arithmetic("%", mod), _arithmetic("%", mod, True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (lt, le, gt, ge))

    def __neg__(self) -> int:
        return 0 - self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | np.integer | Size) and bool(decide(np.equal, self, other))

    def __hash__(self) -> int:
        return 0  # a later condition can make two equal

    def __index__(self) -> int:
        low, high = self.space.bounds(self.expression)
        if low != high:
            raise VaryingSizeError(f"it cannot be compiled for a size that varies over {self}")
        return low

    def __repr__(self) -> str:
        values = self.space.values(self.expression)
        return f"{values.min()}..{values.max()}"

    def __tvm_ffi_object__(self) -> Any:
        return Size.to_tir(self)


def expression_of(size: Any) -> Expression:
    return size.expression if isinstance(size, Size) else int(size)


def varies(*sizes: Any) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def _space_of(sizes: Iterable[Any]) -> SizeSpace | None:
    return next((size.space for size in sizes if isinstance(size, Size)), None)


def decide(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> bool | None:
    """The comparison's answer, or None if that depends on the inputs."""
    if space := _space_of((left, right)):
        left, right = (space.values(expression_of(each)) for each in (left, right))
    answers = np.asarray(compare(left, right))
    return True if answers.all() else None if answers.any() else False


def always(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> bool:
    return decide(compare, left, right) is True


def least(left: int, right: int) -> int:
    space = _space_of((left, right))
    return space.size(("min", *map(expression_of, (left, right)))) if space else min(left, right)


def greatest(left: int, right: int) -> int:
    space = _space_of((left, right))
    return space.size(("max", *map(expression_of, (left, right)))) if space else max(left, right)


def upper_bound(size: int) -> int:
    """No allowed input makes the size larger. Memory is planned by this."""
    return size.space.bounds(size.expression)[1] if isinstance(size, Size) else size


def value_at(size: Any, point: Point) -> Any:
    """The size at that point. Lists are gone through, and anything else is returned as it is."""
    if isinstance(size, list | tuple):
        return type(size)(value_at(each, point) for each in size)
    return (
        int(evaluate(size.expression, size.space.completed(point)))
        if isinstance(size, Size)
        else size
    )


def typical(size: int) -> int:
    """The size at the largest point that is tuned for. Estimates of cost go by this."""
    return int(value_at(size, size.space.tuning_points[-1])) if isinstance(size, Size) else size


def require_equal(left: int, right: int, reason: str) -> int:
    """Allows only sizes for which the two are equal, and returns that size."""
    if left == right:
        return left
    if not (space := _space_of((left, right))):
        raise UnsuitedError(reason)

    def lateness(size: int) -> float:
        """A lone symbol is said to follow from the other side, and a later one from an earlier."""
        is_symbol = isinstance(size, Size) and size.expression[0] == "symbol"
        return expression_of(size)[1] if is_symbol else -math.inf

    source, value = sorted((left, right), key=lateness)
    space.require(value, source, source, reason)
    return space.size(expression_of(source))


def require_at_least(size: int, low: int, reason: str) -> None:
    if space := _space_of((size, low)):
        space.require(size, low, UNBOUNDED, reason)
    elif size < low:
        raise UnsuitedError(reason)
