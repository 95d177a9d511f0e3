"""The quantizer of a serving format, whose scales are trained and whose codes go into the file.

Its scalars are a dict of float32 arrays: the fields of `Scales`, as [*rows, groups], and perhaps
"smoothing", "input_scale" and "order". The key of the scale names the format and the weight's axes
of rows, as in "scale_w4a16:64_rows0". So whatever holds the parameters can read them.
A scale that is trained is held times the codes that it multiplies. It is then about as large as the
weights, so a rate that suits those does not swamp it.

A weight's inputs fill its groups in the rising order of "order". Pruning moves the inputs that have
gone to the end, so the others are in the groups that they will have once the model is shrunk.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import catalog, quantized_array
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.gguf_formats import GgufFormat
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.learned_bits import Scalars
from jaxcomp.numerics.quantized_array import QuantizedArray, as_rows, from_rows
from jaxcomp.numerics.scales import Scales, smallest
from pallas_kernels.backend import Implementation
from pallas_kernels.fake_quant import lsq, reference
from pallas_kernels.packed_matmul.reference import to_words

ORDER = "order"
_MAY_BE_ZERO = "zero", "minimum"
_OF_INPUTS = "smoothing", "input_scale", ORDER
_KEY = re.compile(r"scale_(.+)_rows([\d,]*)")
# A weight starts this far from the edge of its code's cell, or from the grid's end, in steps.
_MARGIN, _END_MARGIN = 0.05, 1e-3
# How far it leans from its code towards the float weight.
_LEAN = 0.8


class Layout(NamedTuple):
    """A weight's format, and its axes of rows: those of any stack, and then the outputs."""

    format: Format
    rows: tuple[int, ...]

    @classmethod
    def of(cls, scalars: Scalars) -> "Layout":
        (found,) = filter(None, map(_KEY.fullmatch, scalars))
        return cls(catalog.parse(found[1]), tuple(map(int, filter(None, found[2].split(",")))))

    @property
    def key(self) -> str:
        return f"scale_{catalog.label(self.format)}_rows{','.join(map(str, self.rows))}"


def has_format(scalars: Scalars) -> bool:
    return any(map(_KEY.fullmatch, scalars))


def fitted(layout: Layout, weight: jax.Array) -> dict[str, jax.Array]:
    """Returns the scalars with which rounding to nearest has the least squared error."""
    rows = as_rows(weight, layout.rows).astype(jnp.float32)
    matrix = rows.reshape(-1, rows.shape[-1])
    scales = layout.format.fit(matrix, weight.dtype, jnp.ones(matrix.shape[1]))

    def by_row(x: jax.Array) -> jax.Array:
        return x.reshape(*(rows.shape[:-1] if len(x) > 1 else [1] * len(layout.rows)), -1)

    return _scalars(layout, jax.tree.map(by_row, scales))


def format_of(array: QuantizedArray) -> Format | None:
    """The scheme whose codes and scales a packed weight has, if there is one."""
    inputs = math.prod(size for axis, size in enumerate(array.shape) if axis not in array.rows)
    groups, own = array.scale.shape[-1], array.input_rounding or InputRounding(None, None, None)

    def form(scales: Scales) -> list[Any]:
        return [x and x.dtype for x in jax.eval_shape(lambda: scales)]

    found = []
    for each in catalog.SCHEMES.values():
        if catalog.is_open(each):
            each = catalog.grouped(each, inputs // groups if groups > 1 else "channel")
        theirs = each.rounding() or InputRounding(None, None, None)
        if (
            (each.grid, theirs.grid, theirs.group_size) == (array.grid, own.grid, own.group_size)
            and each.calibrates_inputs == (own.scale is not None)
            and inputs % each.block == 0
            and each.groups(inputs) == groups
        ):
            like = array.scale.dtype if array.scale.dtype.itemsize > 1 else np.dtype(np.float32)
            if form(_abstract_scales(each, like)) == form(array.scales):
                found.append(each)
    # Only GGUF's types have float16 scales whatever the weight's dtype, or negative ones.
    half = array.scale.dtype == jnp.float16
    is_gguf = half and (array.dtype != jnp.float16 or bool((array.scale < 0).any()))
    return found[-1 if is_gguf else 0] if found else None


def of_packed(array: QuantizedArray, format_: Format) -> dict[str, jax.Array]:
    """Returns the scalars that a packed weight has."""
    rounding = array.input_rounding or InputRounding(None, None, None)
    layout = Layout(format_, array.rows)
    return _scalars(layout, array.scales, smoothing=rounding.smoothing, input_scale=rounding.scale)


def _units(format_: Format) -> dict[str, float]:
    """The fields of `Scales` that are trained, and the power of two that each is held times."""
    if format_.grid.floating:
        return {}
    codes = 2.0 ** math.ceil(math.log2(-format_.grid.low))
    if isinstance(format_, GgufFormat) and format_.scale_bits:
        return {
            "super_scale": codes * 2**format_.scale_bits,
            "super_minimum": 2**format_.scale_bits,
        }
    return {"scale": codes, "minimum": 1}


def _scalars(layout: Layout, scales: Scales, **others: jax.Array | None) -> dict[str, jax.Array]:
    units, given = _units(layout.format), scales._asdict() | others
    fields = {n: jnp.float32(x) * units.get(n, 1) for n, x in given.items() if x is not None}
    fields[layout.key] = fields.pop("scale")
    return fields


def _fields(scalars: Scalars) -> dict[str, jax.Array]:
    """The reverse."""
    layout = Layout.of(scalars)
    units, given = _units(layout.format), {**scalars, "scale": scalars[layout.key]}
    return {name: x / units.get(name, 1) for name, x in given.items()}


def rounding(scalars: Scalars, dtype: Any = jnp.float32) -> InputRounding | None:
    """What the layer does to its input. That is not trained."""
    format_ = Layout.of(scalars).format
    smoothing, scale = jax.lax.stop_gradient((scalars.get("smoothing"), scalars.get("input_scale")))
    if scale is not None:
        scale = _held(scale, jax.eval_shape(lambda: format_.input_scale(jnp.ones(()), dtype)).dtype)
    return format_.rounding(smoothing, scale)


@functools.cache
def _abstract_scales(format_: Format, dtype: np.dtype) -> Scales:
    weight = jax.ShapeDtypeStruct((1, format_.block), jnp.float32)
    return jax.eval_shape(lambda w: format_.fit(w, dtype), weight)


def _held(value: jax.Array, dtype: np.dtype) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.rint(value).astype(dtype)
    # Without the barrier, XLA may drop this cast and the next.
    return jax.lax.optimization_barrier(value.astype(dtype))


def _stored(scalars: Scalars, dtype: np.dtype) -> Scales:
    """The nearest scales that a file holds. None of them is 0."""
    layout, given, fields = Layout.of(scalars), _fields(scalars), {}
    for name, like in _abstract_scales(layout.format, np.dtype(dtype))._asdict().items():
        if like is not None:
            value, kind = jax.lax.stop_gradient(given[name]), like.dtype
            if name not in _MAY_BE_ZERO:
                least = 1 if jnp.issubdtype(kind, jnp.integer) else smallest(kind)
                value = jnp.copysign(jnp.maximum(abs(value), least), value)
            fields[name] = _held(value, kind)
    return Scales(**fields)


def _grid(scalars: Scalars, dtype: np.dtype) -> tuple[jax.Array, jax.Array | None]:
    """Each group's step, and the value of its code 0, as [*rows, groups, 1]."""
    format_, given = Layout.of(scalars).format, _fields(scalars)
    grid, units = format_.grid, _units(format_)

    def trained(name: str, stored: jax.Array | None) -> jax.Array | None:
        if stored is None or name not in units:
            return stored
        return stored.astype(jnp.float32) + (given[name] - jax.lax.stop_gradient(given[name]))

    step, zero = Scales._make(map(trained, Scales._fields, _stored(scalars, dtype))).expand(grid)
    offset = None if zero is None else (-zero * step)[..., None]
    return jax.lax.optimization_barrier((step[..., None], offset))


def _smoothing(scalars: Scalars, rank: int) -> jax.Array | float:
    if (factors := scalars.get("smoothing")) is None:
        return 1.0
    return jax.lax.stop_gradient(jnp.expand_dims(factors, range(factors.ndim - 1, rank - 1)))


@jax.custom_vjp
def _permuted(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is a gather too, where JAX's own would be a scatter."""
    return jnp.take(rows, order, -1, mode="clip")


_permuted.defvjp(
    lambda rows, order, inverse: (_permuted(rows, order, inverse), (order, inverse)),
    lambda saved, cotangent: (_permuted(cotangent, *saved[::-1]), None, None),
)


def _orders(scalars: Scalars) -> tuple[jax.Array, jax.Array]:
    order = jnp.argsort(scalars[ORDER])
    return order, jnp.argsort(order)


def _groups(weight: jax.Array, scalars: Scalars) -> jax.Array:
    """Lays a weight out as float32 [*rows, groups, group size]."""
    layout = Layout.of(scalars)
    rows = as_rows(weight, layout.rows).astype(jnp.float32)
    rows *= _smoothing(scalars, rows.ndim)
    rows = _permuted(rows, *_orders(scalars)) if ORDER in scalars else rows
    return rows.reshape(*rows.shape[:-1], scalars[layout.key].shape[-1], -1)


def _weight(groups: jax.Array, scalars: Scalars, shape: tuple[int, ...]) -> jax.Array:
    """The reverse."""
    rows = groups.reshape(*groups.shape[:-2], -1)
    rows = _permuted(rows, *_orders(scalars)[::-1]) if ORDER in scalars else rows
    return from_rows(rows / _smoothing(scalars, rows.ndim), Layout.of(scalars).rows, shape)


def quantize(
    weight: jax.Array, scalars: Scalars, implementation: Implementation | None
) -> jax.Array:
    """Rounds a weight, with LSQ's gradients."""
    grid, groups = Layout.of(scalars).format.grid, _groups(weight, scalars)
    values = lsq(groups, *_grid(scalars, weight.dtype), ends=grid, implementation=implementation)
    return _weight(values, scalars, weight.shape).astype(weight.dtype)


@jax.jit
def to_packed(weight: jax.Array, scalars: Scalars) -> QuantizedArray:
    """Returns the codes and scales that `quantize` stands for. Inputs must be in their order."""
    (format_, rows), (step, offset) = Layout.of(scalars), _grid(scalars, weight.dtype)
    codes = reference.lsq_codes(_groups(weight, scalars), 1 / step, offset, format_.grid)
    words = to_words(codes.reshape(*codes.shape[:-2], -1), format_.grid)
    scales, inputs = _stored(scalars, weight.dtype), rounding(scalars, weight.dtype)
    return quantized_array.packed(
        words, scales, inputs, weight.shape, weight.dtype, rows, format_.grid
    )


def positions(array: QuantizedArray, scalars: Scalars, original: jax.Array | None) -> jax.Array:
    """Returns places on the grid that round to an array's codes, as [*rows, groups, group size].

    They lean towards the `original` weight. So the codes that it nearly got are the first to flip.
    """
    grid, (step, offset) = array.grid, _grid(scalars, array.dtype)
    codes = as_rows(array.codes(), array.rows).astype(jnp.float32)
    codes = codes.reshape(*codes.shape[:-1], step.shape[-2], -1)
    if original is None:
        return within(codes, scalars)
    exact = (_groups(original, scalars) - (0 if offset is None else offset)) / step
    reach = (0.5 - _MARGIN) * grid.spacing(codes * (1 - _END_MARGIN))
    return within(codes + (_LEAN * (exact - codes)).clip(-reach, reach), scalars)


def within(places: jax.Array, scalars: Scalars) -> jax.Array:
    """Keeps places inside the grid's ends, where they have a gradient."""
    grid = Layout.of(scalars).format.grid
    return places.clip(grid.low + _END_MARGIN, grid.high - _END_MARGIN)


def at_positions(places: jax.Array, scalars: Scalars, like: Any) -> jax.Array:
    """Returns the float32 weight that lies at these places, for one of this shape and dtype."""
    step, offset = _grid(scalars, like.dtype)
    return _weight(places * step + (0 if offset is None else offset), scalars, like.shape)


def with_places(array: QuantizedArray, places: jax.Array, scalars: Scalars) -> QuantizedArray:
    """Returns a packed weight with the codes at these places, and with these scales."""
    codes = array.grid.nearest(places).reshape(*places.shape[:-2], -1)
    words, scales = to_words(codes, array.grid), _stored(scalars, array.dtype)
    rest = array.input_rounding, array.shape, array.dtype, array.rows, array.grid
    return quantized_array.packed(words, scales, *rest)


def following(weight: jax.Array, scalars: Scalars) -> dict[str, jax.Array]:
    """Where no code stands for 0, a row that is pruned gets the least scales."""
    format_, rows = layout = Layout.of(scalars)
    if format_.grid.levels is None and "minimum" not in scalars:
        return dict(scalars)
    alive = as_rows(weight, rows).any(-1, keepdims=True)
    outer = {"super_scale", "super_minimum"} & scalars.keys() or {layout.key, "minimum"}
    return {name: x * alive if name in outer else x for name, x in scalars.items()}


def regrouped(weight: jax.Array, scalars: Scalars, gone: jax.Array) -> dict[str, jax.Array]:
    """Moves the inputs that are `gone` to the end and, if that changes groups, fits new scales."""
    layout, order = Layout.of(scalars), jnp.argsort(gone)

    def refitted() -> dict[str, jax.Array]:
        rows = jnp.take(jnp.where(gone, 0, as_rows(weight, layout.rows)), order, -1, mode="clip")
        places = 1 + jnp.argsort(order).astype(jnp.float32)
        return fitted(layout, from_rows(rows, layout.rows, weight.shape)) | {ORDER: places}

    return jax.lax.cond((order != _orders(scalars)[0]).any(), refitted, lambda: dict(scalars))


def is_in_order(scalars: Scalars) -> bool:
    return ORDER not in scalars or bool((jnp.diff(scalars[ORDER]) > 0).all())


def cut(
    scalars: Scalars, shape: tuple[int, ...], indices: Mapping[int, np.ndarray]
) -> dict[str, jax.Array]:
    """Returns the scalars of a weight that is shrunk to `shape`, given what each axis keeps."""
    rows, result = Layout.of(scalars).rows, dict(scalars)
    inputs = math.prod(size for axis, size in enumerate(shape) if axis not in rows)
    before = result.pop(ORDER).size if ORDER in scalars else inputs
    for name in result.keys() - _OF_INPUTS:
        for place, axis in enumerate(rows):
            if axis in indices and result[name].shape[place] > 1:
                index = as_rows(jnp.asarray(indices[axis]), rows)
                result[name] = jnp.take_along_axis(result[name], index, place, mode="clip")
        result[name] = result[name][..., : -(-result[name].shape[-1] * inputs // before)]
    return result


def scale_bytes(scalars: Scalars, dtype: Any) -> int:
    """Those of all the scales of a packed weight of this dtype."""
    stored = jax.eval_shape(functools.partial(_stored, dtype=dtype), dict(scalars))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(stored))
