"""What calibration learns about the tokens that a layer reads.

X is what the quantized model feeds the layer, as [tokens, inputs]. Every array leads with the stack
of matrices: the experts, or the groups of a convolution. While batches are added, each device has
a stack of its own, and they lie one after another.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.graph.layers.matmul import Product
from jaxcomp.ptq import compiling, sharding
from jaxcomp.ptq.segments import Readers

_STRIP, _MOST_STRIPS = 64, 8


class Moments(NamedTuple):
    """Sums over all tokens.

    Attributes:
      strips: horizontal strips of the Hessian XᵀX, each from the diagonal rightwards. The rest
        follows by symmetry.
      absmax: the largest magnitude of each feature.
      tokens: how many are neither padding nor all zero.
    """

    strips: list[jax.Array]
    absmax: jax.Array
    tokens: jax.Array


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["sums", "tokens"], meta_fields=["projected"]
)
@dataclasses.dataclass(frozen=True)
class Drift:
    """D = (X_float - X)ᵀX, summed over the tokens that the float model ran on.

    Attributes:
      sums: D or, if `projected`, W D for the one weight W that reads X.
      tokens: how many there were.
    """

    sums: jax.Array
    tokens: jax.Array
    projected: bool


class Totals(NamedTuple):
    """The finished statistics. Without the correction there is no drift."""

    moments: Moments
    drift: Drift | None


def edges(inputs: int) -> list[tuple[int, int]]:
    """The rows of each strip. More strips take fewer products, but each runs less well."""
    units = max(inputs // _STRIP, 1)
    count = min(math.isqrt(units), _MOST_STRIPS)
    return list(itertools.pairwise([*(units * i // count * _STRIP for i in range(count)), inputs]))


def drift_rows(outputs: int, inputs: int, readers: int) -> int:
    """W D takes two products with W's shape, and D one that is square. This picks the cheaper."""
    return outputs if readers == 1 and 2 * outputs < inputs else inputs


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Finds X in a product's data. Products with one layout are equal, and so compiled once."""

    layout: Hashable
    product: Product = dataclasses.field(compare=False)

    def __call__(self, data: list[jax.Array], marked: list[jax.Array]) -> jax.Array:
        """Returns a stack for each device, with its share of the tokens. Padding becomes zero."""
        x = self.product.tokens(data[0])
        if marked[1:]:
            x = jnp.where(marked[-1][..., None], x, 0)
        stack, _, n = x.shape
        shares = sharding.padded(x, 1).reshape(stack, sharding.count(), -1, n).swapaxes(0, 1)
        return sharding.shard(shares.reshape(-1, *shares.shape[2:]))


class Statistics:
    """The running sums for the layers that read one tensor. No call waits for the device.

    Args:
      shape: the `Product.shape` of one of them.
      meshes: the devices. Each sums its own tokens, and sends nothing until `finish`.
      corrects: whether the drift is gathered, from the batches that come with float inputs.
      projection: the stack of W, to gather W D in place of D.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        meshes: sharding.Meshes,
        corrects: bool,
        projection: jax.Array | None,
    ) -> None:
        self._shape, self._meshes = shape, meshes
        self._corrects, self._projection = corrects, projection
        self._moments: Moments | None = None
        self._drift: Drift | None = None

    def add(
        self, readers: Readers | None, data: list[jax.Array], floats: list[jax.Array] | None
    ) -> None:
        """Adds a batch, given `readers.data` in the quantized model and perhaps the float one."""
        assert readers is not None
        (stack, outputs, n), tokens = self._shape, Tokens(readers.layout, readers.products[0])
        data, floats = self._meshes.inward((data, floats))
        with self._meshes.automatic():
            stack *= sharding.count()
            if self._moments is None:
                self._moments = no_moments(stack, n)
            self._moments = sharding.in_turn(add_moments(tokens, self._moments, data))
            if self._corrects and floats is not None:
                if self._drift is None:
                    projected = self._projection is not None
                    self._drift = no_drift(stack, outputs if projected else n, n, projected)
                drift = add_drift(tokens, self._drift, data, floats, self._projection)
                self._drift = sharding.in_turn(drift)

    def finish(self) -> Totals | None:
        """Gives up the sums of all devices together, or None if no batch was added."""
        moments, drift = self._moments, self._drift
        self._moments = self._drift = self._projection = None
        if moments is None:
            return None
        if sharding.count() == 1:
            return Totals(moments, drift)
        with self._meshes.automatic():
            return sharding.in_turn(combined(moments, drift))


def _zeros(stack: int, *shape: int) -> jax.Array:
    return sharding.shard(jnp.zeros((stack, *shape), jnp.float32))


@compiling.jit(static_argnums=(0, 1))
def no_moments(stack: int, n: int) -> Moments:
    strips = [_zeros(stack, stop - start, n - start) for start, stop in edges(n)]
    return Moments(strips, _zeros(stack, n), _zeros(stack))


@compiling.jit(static_argnums=(0, 1, 2, 3))
def no_drift(stack: int, rows: int, n: int, projected: bool) -> Drift:
    return Drift(_zeros(stack, rows, n), _zeros(stack), projected)


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)


def with_tokens(total: Moments, x: jax.Array, weighted: jax.Array) -> Moments:
    """Adds [..., tokens, inputs]. The Hessian is that of `weighted`, which scales each token."""
    strips = [
        strip + _product("...ti,...tj->...ij", weighted[..., start:stop], weighted[..., start:])
        for strip, (start, stop) in zip(total.strips, edges(x.shape[-1]), strict=True)
    ]
    absmax = jnp.maximum(total.absmax, abs(x).max(-2).astype(jnp.float32))
    return Moments(strips, absmax, total.tokens + x.any(-1).sum(-1, jnp.float32))


def with_errors(total: Drift, error: jax.Array, x: jax.Array) -> Drift:
    """Adds [..., tokens, inputs], and their inherited error."""
    sums = total.sums + _product("...ti,...tj->...ij", error, x)
    return Drift(sums, total.tokens + x.any(-1).sum(-1, jnp.float32), total.projected)


@compiling.jit(static_argnums=0, donate_argnums=1)
def add_moments(tokens: Tokens, total: Moments, data: list[jax.Array]) -> Moments:
    x = tokens(data, data)
    return jax.tree.map(sharding.shard, with_tokens(total, x, x))


@compiling.jit(static_argnums=0, donate_argnums=1)
def add_drift(
    tokens: Tokens,
    total: Drift,
    data: list[jax.Array],
    floats: list[jax.Array],
    weights: jax.Array | None,
) -> Drift:
    x = tokens(data, data)
    error = tokens(floats, data) - x
    if weights is not None:
        error = _product("dstn,smn->dstm", error.reshape(-1, len(weights), *x.shape[1:]), weights)
        error = error.reshape(*x.shape[:2], -1).astype(x.dtype)
    return jax.tree.map(sharding.shard, with_errors(total, error, x))


@compiling.jit
def combined(moments: Moments, drift: Drift | None) -> Totals:
    """Adds up the devices' sums. This is the only time that they cross between devices."""
    devices = sharding.count()
    moments, drift = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), (moments, drift))
    # Each device's absmax travels in a slot of its own, so that one sum carries everything.
    moments = moments._replace(absmax=moments.absmax[:, None] * jnp.eye(devices)[..., None, None])
    moments, drift = jax.tree.map(lambda x: sharding.replicate(x.sum(0)), (moments, drift))
    if drift is not None and drift.projected:
        drift = dataclasses.replace(drift, sums=sharding.shard(drift.sums, 1))
    return Totals(sharding.replicate(moments._replace(absmax=moments.absmax.max(0))), drift)


def for_the_host(moments: Moments) -> tuple[jax.Array, jax.Array]:
    """The tokens and the absmax, where every host can read them."""
    small = moments.tokens, moments.absmax
    return small if sharding.count() == 1 else sharding.in_turn(_replicated(small))


@compiling.jit
def _replicated(arrays: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return sharding.replicate(arrays)


def hessian(strips: list[jax.Array]) -> jax.Array:
    """Returns the whole of one Hessian."""
    n = strips[0].shape[-1]
    upper = jnp.concat([jnp.pad(strip, [(0, 0), (n - strip.shape[-1], 0)]) for strip in strips])
    return jnp.where(jnp.tri(n, dtype=bool), upper.T, upper)


def diagonal(strips: list[jax.Array]) -> jax.Array:
    """Returns the diagonal of one Hessian."""
    return jnp.concat([strip.diagonal() for strip in strips])
