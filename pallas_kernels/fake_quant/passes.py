"""The reference's four passes as kernels, for any back end that can map a function over blocks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from pallas_kernels.fake_quant import reference
from pallas_kernels.fake_quant.case import Tiles
from pallas_kernels.fake_quant.reference import Ends, Gradients, LsqGradients

Body = Callable[..., Sequence[Array | None]]


def is_per_row(scalar: Array) -> bool:
    """Whether each run of a tensor's last axis has its own, as a group of weights does."""
    return scalar.size > 1 and scalar.shape[-1] == 1


class MapBlocks(Protocol):
    """Runs `body(*tensors, *scalars)` on each block of the tensors, in one kernel called `name`.

    `body` returns a block of the result, and then `sums` terms of that shape. The kernel returns
    the whole result, and then each term summed to the shape of the scalars.
    """

    def __call__(
        self,
        name: str,
        body: Body,
        tensors: Sequence[Array],
        scalars: Sequence[Array | None],
        sums: int,
        *,
        tiles: Tiles,
        interpret: bool,
    ) -> list[Array]: ...


@dataclasses.dataclass(frozen=True)
class Passes:
    """Each method is the function of that name in `reference`, as one kernel.

    Its `launch` is `tiles=` and `interpret=`.

    Attributes:
        map_blocks: The back end's `pallas_call`.
        round_: Rounds to the nearest integer, and ties to even.
        clipping_drops_nan: Whether the back end's minimum and maximum ignore a NaN.
    """

    map_blocks: MapBlocks
    round_: reference.Round = jnp.rint
    clipping_drops_nan: bool = False

    def _keep_nan(self, inverse_d: Array, x: Array, q_m: Array) -> Array:
        """Puts a NaN that clipping would drop into 1 / d, by which the result is multiplied."""
        if not self.clipping_drops_nan:
            return inverse_d
        return jnp.where((x == x) & (q_m == q_m), inverse_d, jnp.nan)

    def forward(
        self,
        x: Array,
        d: Array,
        q_m: Array,
        t: Array | None,
        **launch: Any,
    ) -> Array:
        def body(x: Array, d: Array, inverse_d: Array, q_m: Array, t: Array | None) -> list[Array]:
            return [reference.codes(x, self._keep_nan(inverse_d, x, q_m), q_m, t, self.round_) * d]

        return self.map_blocks("fake_quant_forward", body, [x], [d, 1 / d, q_m, t], 0, **launch)[0]

    def backward(
        self,
        x: Array,
        cotangent: Array,
        d: Array,
        q_m: Array,
        t: Array | None,
        **launch: Any,
    ) -> Gradients:
        def body(
            x: Array, cotangent: Array, inverse_d: Array, q_m: Array, t: Array | None
        ) -> Gradients:
            inverse_d = self._keep_nan(inverse_d, x, q_m)
            return reference.gradient_terms(x, cotangent, inverse_d, q_m, t, self.round_)

        sums = 2 if t is None else 3
        for_x, for_d, for_q_m, *for_t = self.map_blocks(
            "fake_quant_backward", body, [x, cotangent], [1 / d, q_m, t], sums, **launch
        )
        return for_x, for_d, for_q_m, for_t[0] if for_t else None

    def lsq_forward(
        self,
        x: Array,
        d: Array,
        z: Array | None,
        *,
        ends: Ends,
        **launch: Any,
    ) -> Array:
        def body(x: Array, d: Array, inverse_d: Array, z: Array | None) -> list[Array]:
            codes = reference.lsq_codes(x, inverse_d, z, ends, self.round_)
            return [reference.lsq_values(codes, d, z)]

        return self.map_blocks("lsq_forward", body, [x], [d, 1 / d, z], 0, **launch)[0]

    def lsq_backward(
        self,
        x: Array,
        cotangent: Array,
        d: Array,
        z: Array | None,
        *,
        ends: Ends,
        **launch: Any,
    ) -> LsqGradients:
        def body(x: Array, cotangent: Array, inverse_d: Array, z: Array | None) -> LsqGradients:
            return reference.lsq_gradient_terms(x, cotangent, inverse_d, z, ends, self.round_)

        sums = 1 if z is None else 2
        for_x, for_d, *for_z = self.map_blocks(
            "lsq_backward", body, [x, cotangent], [1 / d, z], sums, **launch
        )
        return for_x, for_d, for_z[0] if for_z else None
