"""Rewrites the parameters of a primitive that spell out a size or a position."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcomp.graph.trace import Node, Value

# For each narrowed value, the indices that it keeps on each narrowed axis.
Kept = Mapping[Value, Mapping[int, np.ndarray]]


def shape(value: Value, kept: Kept) -> tuple[int, ...]:
    return _places(value, kept, value.shape)


def _places(value: Value, kept: Kept, places: tuple[int, ...]) -> tuple[int, ...]:
    """Returns how many indices remain ahead of a place on each axis."""
    axes = kept.get(value, {})
    return tuple(int(axes[i].searchsorted(n)) if i in axes else n for i, n in enumerate(places))


def parameters(node: Node, kept: Kept) -> dict[str, Any]:
    """Returns the parameters that change. A result that comes out wider is sliced afterwards."""
    assert node.eqn is not None
    params = node.eqn.params  # Their other sizes may be symbolic.
    if node.primitive == "broadcast_in_dim":
        return {"shape": _places(node.outputs[0], kept, params["shape"])}
    if kept.keys().isdisjoint(node.inputs):
        return {}
    operand = node.inputs[0]
    match node.primitive:
        case "reshape":
            return {"new_sizes": _places(node.outputs[0], kept, params["new_sizes"])}
        case "slice":
            names = "start_indices", "limit_indices"
            return {name: _places(operand, kept, params[name]) for name in names}
        case "dynamic_slice" | "gather":
            return {"slice_sizes": _places(operand, kept, params["slice_sizes"])}
        case "split" if (indices := kept[operand].get(params["axis"])) is not None:
            ends = indices.searchsorted(list(itertools.accumulate(params["sizes"], initial=0)))
            return {"sizes": tuple(np.diff(ends).tolist())}
        case "conv_general_dilated":
            numbers, (data, kernel) = params["dimension_numbers"], node.inputs
            read = shape(data, kept)[numbers.lhs_spec[1]]
            return {"feature_group_count": read // shape(kernel, kept)[numbers.rhs_spec[1]]}
    return {}
