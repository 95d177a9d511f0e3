"""Numbers that remember the arithmetic which made them, so that a plan can show its formulas."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

_SUM, _PRODUCT, _ATOM = range(3)
_OPERATORS = {
    "+": (operator.add, _SUM),
    "-": (operator.sub, _SUM),
    "*": (operator.mul, _PRODUCT),
    "/": (operator.truediv, _PRODUCT),
}


class Symbol(NamedTuple):
    """What a name in a formula stands for."""

    value: float
    meaning: str


class Description(NamedTuple):
    """An expression in names, the same in numbers, its names, and how tightly it binds."""

    formula: str
    numbers: str
    symbols: Mapping[str, Symbol]
    precedence: int = _ATOM

    def within(self, precedence: int) -> "Description":
        if self.precedence >= precedence:
            return self
        return Description(f"({self.formula})", f"({self.numbers})", self.symbols)


class Quantity(float):
    """A float with a description. `+`, `-`, `*` and `/` keep it, in any code that takes floats.

    With `n = named("inputs", 64, "of a layer")`, `4 * n * n` is 16384.0, and its formula is
    "4 * inputs * inputs". `max` and `min` give the operand that they choose.
    """

    description: Description

    def __add__(self, other: float) -> float:
        return _apply(self, "+", other)

    def __radd__(self, other: float) -> float:
        return _apply(other, "+", self)

    def __sub__(self, other: float) -> float:
        return _apply(self, "-", other)

    def __rsub__(self, other: float) -> float:
        return _apply(other, "-", self)

    def __mul__(self, other: float) -> float:
        return _apply(self, "*", other)

    def __rmul__(self, other: float) -> float:
        return _apply(other, "*", self)

    def __truediv__(self, other: float) -> float:
        return _apply(self, "/", other)

    def __rtruediv__(self, other: float) -> float:
        return _apply(other, "/", self)


def named(name: str, value: float, meaning: str) -> float:
    """Returns `value` as a quantity that formulas call `name`."""
    plain = _plain(value)
    return _quantity(value, Description(name, repr(plain), {name: Symbol(plain, meaning)}))


def describe(value: float) -> Description:
    """How a number came about. A plain one stands for itself."""
    if isinstance(value, Quantity):
        return value.description
    return Description(text := repr(_plain(value)), text, {})


def _plain(value: float) -> float:
    return int(value) if float(value).is_integer() else float(value)


def _quantity(value: float, description: Description) -> Quantity:
    result = Quantity(value)
    result.description = description
    return result


def _apply(left: float, sign: str, right: float) -> float:
    function, precedence = _OPERATORS[sign]
    if sign in "+*" and not isinstance(left, Quantity) and left == (0 if sign == "+" else 1):
        return right
    a = describe(left).within(precedence)
    b = describe(right).within(precedence + (sign in "-/"))
    description = Description(
        formula=f"{a.formula} {sign} {b.formula}",
        numbers=f"{a.numbers} {sign} {b.numbers}",
        symbols={**a.symbols, **b.symbols},
        precedence=precedence,
    )
    return _quantity(function(float(left), float(right)), description)
