"""Counts each layer's width, bits, MACs, BOPs and bytes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import as_compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.pruning.find_groups import build_groups
from jaxcomp.graph.pruning.work import of_layers, of_others
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import learned
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.report import render


class LayerSummary(NamedTuple):
    """One dense or conv layer. `bytes` is what its weight takes as it is stored now."""

    name: str
    kind: str
    width: int
    original_width: int
    weight_bits: int
    activation_bits: int
    macs: int
    bops: int
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A model's costs on one input. It prints as a table, and shows as HTML in a notebook.

    Attributes:
      layers: the dense and conv layers, in the order they run. A stack of layers is one.
      left_whole: why each layer or matrix cannot be pruned.
      left_float: why each layer or matrix of a quantized model is not quantized.
      macs: the multiply-accumulates of all layers.
      bops: the sum of each layer's MACs times its weight bits times its activation bits.
      bytes: the size of all arrays, biases, running state and quantizers included.
      original_macs: the same as `macs` before compression, as are the two below.
      original_bops: BOPs before compression.
      original_bytes: bytes before compression.
      group_sizes: how many inputs share a scale, in each packed layer whose outputs share none.
    """

    layers: tuple[LayerSummary, ...]
    left_whole: Mapping[str, str]
    left_float: Mapping[str, str]
    macs: int
    bops: int
    bytes: int
    original_macs: int
    original_bops: int
    original_bytes: int
    group_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return render.text(self)

    def _repr_html_(self) -> str:
        return render.html(self)


def summary(
    apply: Apply,
    params: paths.PyTree,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    state: Any = None,
) -> Summary:
    """Measures a model at any stage of compression.

    Widths and bytes are those of the arrays as they are: they fall with `shrink` and `pack`.

    Args:
      apply: the model.
      params: its parameters.
      *inputs: an input. MACs and BOPs are for all of it, so pass a batch of one for one example's.
      kwargs: keyword arguments for `apply`.
      state: a mask that marks running state, if no earlier verb was told.
    """
    model = as_compressed("summary", apply, params, state)
    example = Inputs.example("summary", inputs, kwargs)
    weights, quantizers = model.split(params)
    analysis, leaves = model.analyse(weights, example), paths.flatten(weights)

    def bits(name: str, role: str, value: Any) -> int:
        if isinstance(leaf := leaves[name], QuantizedArray):
            if role == "w":
                return leaf.bits
            if leaf.input_rounding and leaf.input_rounding.grid:
                return leaf.input_rounding.grid.bits
        if scalars := quantizers.get(name, {}).get(role):
            signed = role == "w" or name not in model.unsigned
            return learned.width(scalars, signed)
        return 8 * value.dtype.itemsize

    rows, original_macs, original_bops = [], 0, 0
    for work in (*of_layers(analysis), *of_others(analysis, model.state)):
        widths = bits(work.name, "w", work.weight), bits(work.name, "x", work.data)
        bops, size = work.macs * math.prod(widths), _bytes(leaves[work.name])
        rows.append(LayerSummary(*work[:4], *widths, work.macs, bops, size))
        original_macs += work.full_macs
        original_bops += work.float_bops

    left_float = (
        {**model.unquantized, **analysis.not_layers} if model.quantized else model.unquantized
    )
    return Summary(
        layers=tuple(rows),
        left_whole=build_groups(analysis, model.state, example, quantizers).left_whole,
        left_float=left_float,
        macs=sum(row.macs for row in rows),
        bops=sum(row.bops for row in rows),
        bytes=_bytes(params),
        original_macs=original_macs,
        original_bops=original_bops,
        original_bytes=sum(
            math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in analysis.graph.leaves.values()
        ),
        group_sizes={row.name: n for row in rows if (n := _group_size(leaves[row.name]))},
    )


def _group_size(leaf: Any) -> int | None:
    if not isinstance(leaf, QuantizedArray) or not leaf.rows:
        return None
    own_scales = leaf.scale.shape[:-1] == leaf.words.shape[:-1]
    return math.prod(leaf.shape) // leaf.scale.size if own_scales else None


def _bytes(tree: paths.PyTree) -> int:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in types)
