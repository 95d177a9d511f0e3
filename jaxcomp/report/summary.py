"""Counts each layer's width, bits, MACs, BOPs and bytes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import as_compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.pruning.costs import LayerCost
from jaxcomp.graph.pruning.find_groups import build_groups
from jaxcomp.graph.pruning.groups import grouping_of
from jaxcomp.graph.quant_tree import with_formats
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import learned
from jaxcomp.numerics.learned_format import Layout
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.report import render

_HEADINGS = ("layer", "width", "w bits", "x bits", "MACs", "BOPs", "bytes")


class LayerSummary(NamedTuple):
    """One dense, conv or embedding layer. `bytes` is what its weight takes as it is stored now."""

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
      layers: the embeddings, the dense and conv layers in the order they run, and then any other
        products with a weight, which cannot be compressed. A stack of layers is one.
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
        return render.text(_page(self))

    def _repr_html_(self) -> str:
        return render.html(_page(self))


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
        Given several `Call`s, they are for all of those.
      kwargs: keyword arguments for `apply`.
      state: a mask that marks running state, if no earlier verb was told.

    Examples:
      >>> costs = jaxcomp.summary(apply, params, x[:1])
      >>> share_left = costs.bops / costs.original_bops
    """
    model = as_compressed("summary", apply, params, state)
    example = Inputs.example("summary", inputs, kwargs)
    weights, quantizers = model.split(params)
    analysis, leaves = model.analyse(weights, example), paths.flatten(weights)

    groups = build_groups(analysis, model.state, example, quantizers)
    costs = grouping_of(groups).costs
    formats = {name: Layout.of(own).format for name, own in with_formats(quantizers).items()}

    def bits(name: str, role: str) -> int:
        if isinstance(leaf := leaves.get(name), QuantizedArray):
            if role == "w":
                return leaf.bits
            if leaf.input_rounding and leaf.input_rounding.grid:
                return leaf.input_rounding.grid.bits
        if role == "x" and name in formats and (grid := formats[name].input_grid):
            return grid.bits
        if scalars := quantizers.get(name, {}).get(role):
            return learned.bits_of(scalars, signed=role == "w" or name not in model.unsigned)
        return costs.layers[name].float_bits["wx".index(role)]

    def layer_summary(name: str, cost: LayerCost) -> LayerSummary:
        macs, weight_bits, input_bits = cost.macs(costs.current), bits(name, "w"), bits(name, "x")
        return LayerSummary(
            name=name,
            kind=cost.kind,
            width=cost.width(costs.current),
            original_width=cost.width(costs.original),
            weight_bits=weight_bits,
            activation_bits=input_bits,
            macs=macs,
            bops=macs * weight_bits * input_bits,
            bytes=_bytes(leaves.get(name)),
        )

    rows = [layer_summary(name, cost) for name, cost in costs.layers.items()]
    original = [(cost.macs(costs.original), cost.float_bits) for cost in costs.layers.values()]
    left_float = (
        {**model.unquantized, **analysis.not_layers} if model.quantized else model.unquantized
    )
    return Summary(
        layers=tuple(rows),
        left_whole=groups.left_whole,
        left_float=left_float,
        macs=sum(row.macs for row in rows),
        bops=sum(row.bops for row in rows),
        bytes=_bytes(params),
        original_macs=sum(macs for macs, _ in original),
        original_bops=sum(macs * math.prod(float_bits) for macs, float_bits in original),
        original_bytes=sum(
            math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in analysis.graph.leaves.values()
        ),
        group_sizes={row.name: n for row in rows if (n := _group_size(leaves.get(row.name)))},
    )


def _group_size(leaf: jax.Array | QuantizedArray | None) -> int | None:
    if not isinstance(leaf, QuantizedArray) or not leaf.rows:
        return None
    own_scales = leaf.scale.shape[:-1] == leaf.words.shape[:-1]
    return math.prod(leaf.shape) // leaf.scale.size if own_scales else None


def _bytes(tree: paths.PyTree) -> int:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in types)


def _page(summary: Summary) -> render.Page:
    layers = [
        [
            row.name,
            f"{row.width}/{row.original_width}",
            *(
                f"{n:,}"
                for n in (row.weight_bits, row.activation_bits, row.macs, row.bops, row.bytes)
            ),
            *([str(summary.group_sizes[row.name])] if row.name in summary.group_sizes else []),
        ]
        for row in summary.layers
    ]
    others = summary.bytes - sum(row.bytes for row in summary.layers)
    now = (summary.macs, summary.bops, summary.bytes)
    before = (summary.original_macs, summary.original_bops, summary.original_bytes)
    shares = (f"{a / b:.2%}" if b else "" for a, b in zip(now, before, strict=True))
    return render.Page(
        headings=[*_HEADINGS, *["group"] * bool(summary.group_sizes)],
        rows=[*layers, ["other arrays", *[""] * 5, f"{others:,}"]],
        totals=[
            ["total", "", "", "", *(f"{n:,}" for n in now)],
            ["of original", "", "", "", *shares],
        ],
        notes=_notes(summary),
    )


def _notes(summary: Summary) -> list[str]:
    notes = []
    for name in {**summary.left_whole, **summary.left_float}:
        whole, kept_float = summary.left_whole.get(name), summary.left_float.get(name)
        if whole == kept_float:
            notes.append(f"{name} is left whole and unquantized: {whole}.")
        else:
            pairs = (("whole", whole), ("unquantized", kept_float))
            notes += [f"{name} is left {how}: {reason}." for how, reason in pairs if reason]
    return notes
