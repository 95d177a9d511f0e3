"""cuDNN's flash attention, which never writes its scores to memory, and when it can be used.

Elsewhere `jax.nn.dot_product_attention` is not fused and computes every masked score, so
`softmax.attend`, which skips many, does less work.
"""

import functools
from typing import Literal

import jax

from jaxcomp.llm.models.softmax import Softmax
from jaxcomp.llm.progress import LOG

_IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"
_LARGEST_HEAD = 128


def suits(platform: str, itemsize: int, head_size: int) -> bool:
    """Whether to try it. It has no float32, and refuses queries and keys sharded differently."""
    alone = platform == "gpu" and jax.default_backend() == "gpu" and jax.device_count() == 1
    return alone and itemsize == 2 and head_size % 8 == 0 and head_size <= _LARGEST_HEAD


def can_run(q: jax.Array, k: jax.Array, softmax: Softmax) -> bool:
    """Whether `attend` suits these queries and keys, and compiles for this GPU."""
    if not suits(jax.default_backend(), q.dtype.itemsize, q.shape[-1]):
        return False
    return _compiles(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k)), softmax)


@functools.cache
def _compiles(q: jax.ShapeDtypeStruct, k: jax.ShapeDtypeStruct, softmax: Softmax) -> bool:
    """Only cuDNN knows what its version supports on each compute capability."""
    try:
        jax.jit(functools.partial(attend, softmax=softmax)).lower(q, k, k).compile()
    except (RuntimeError, ValueError) as error:
        LOG.info("Attention runs without cuDNN, and so more slowly: %s", error)
        return False
    return True


def attend(q: jax.Array, k: jax.Array, v: jax.Array, softmax: Softmax) -> jax.Array:
    """Causal attention. All are [batch, positions, heads, head size], as the result is."""
    window = softmax.window
    sides = None if window is None or window >= q.shape[1] else (window - 1, 0)
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=softmax.scale,
        is_causal=True,
        local_window_size=sides,
        implementation=_IMPLEMENTATION,
    )
