"""Times compiled calls, and measures what limits them on the default device."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 5, 0.02, 50


def seconds(call: Callable[[], Any]) -> float:
    """The median time of a call. Calls are queued, so that the device does not wait for Python."""

    def each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    each(1)
    count = int(np.clip(_ROUND_SECONDS / each(1), 1, _MOST_CALLS))
    return statistics.median(each(count) for _ in range(_ROUNDS))


class Limits(NamedTuple):
    """What XLA reaches in a large copy and a large bfloat16 product, and a bare call's time."""

    bytes_a_second: float
    flops_a_second: float
    call_seconds: float

    @classmethod
    def measure(cls, side: int = 8192) -> "Limits":
        x = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)

        def of(function: Any, *operands: jax.Array) -> float:
            return seconds(functools.partial(jax.jit(function), *operands))

        wide = jnp.tile(x, (4, 1))
        copy, product = of(jnp.negative, wide), of(jnp.matmul, x, x)
        return cls(2 * wide.nbytes / copy, 2 * side**3 / product, of(jnp.negative, x[0, :1]))

    def seconds(self, bytes_moved: int, flops: int) -> float:
        return max(bytes_moved / self.bytes_a_second, flops / self.flops_a_second)
