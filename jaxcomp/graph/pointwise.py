"""The primitives that work element by element, and what they make of known values."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.trace import Node

IDENTITIES = frozenset(
    {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}
    | {"stop_gradient"}
)


def _compare(test: np.ufunc) -> Callable[..., Any]:
    return lambda a, b: np.where(np.isnan(a + b), np.nan, test(a, b))


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    result = np.where(np.all([case == cases[0] for case in cases], axis=0), cases[0], np.nan)
    for index, case in enumerate(cases):
        result = np.where(which == index, case, result)
    return result


# NaN stands for a value that is not known.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES, lambda a: a),
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "clamp": lambda low, a, high: np.minimum(np.maximum(a, low), high),
    "cos": np.cos,
    "div": lambda a, b: np.where((a == 0) & (b != 0), 0, a / b),
    "eq": _compare(np.equal),
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": _compare(np.greater_equal),
    "gt": _compare(np.greater),
    "le": _compare(np.less_equal),
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
    "lt": _compare(np.less),
    "max": np.maximum,
    "min": np.minimum,
    "mul": lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
    "ne": _compare(np.not_equal),
    "neg": np.negative,
    "select_n": _select,
    "sign": np.sign,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_OTHERS = {
    *("and", "atan", "atan2", "cbrt", "ceil", "erf_inv", "exp2", "floor", "integer_pow"),
    *("is_finite", "not", "or", "pow", "reduce_precision", "rem", "round", "rsqrt", "xor"),
}
PRIMITIVES = frozenset(_OTHERS | _RULES.keys())
SINGULAR_AT_ZERO = frozenset({"cbrt", "div", "log", "rsqrt", "sqrt"})  # in the last operand


def evaluate(node: Node, operands: list[np.ndarray]) -> np.ndarray:
    """Applies a pointwise node to values of which some are NaN, for unknown."""
    with np.errstate(all="ignore"):
        if node.primitive == "integer_pow":
            result = operands[0] ** node.params["y"] + 0 * operands[0]
        elif node.primitive in _RULES:
            result = _RULES[node.primitive](*operands)
        else:
            result = np.full_like(operands[0], np.nan)
    if not jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        # Integer arithmetic truncates and wraps, so only 0 and 1 are trusted.
        return np.where((result == 0) | (result == 1), result, np.nan)
    return np.asarray(result, float)
