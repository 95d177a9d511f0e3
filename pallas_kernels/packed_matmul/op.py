"""Multiplication by packed weights, over whichever back end suits the call."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backend, packing, rules, sharding
from pallas_kernels.backend import Implementation
from pallas_kernels.grids import Grid
from pallas_kernels.kernel import Kernel
from pallas_kernels.packed_matmul import cpu, reference
from pallas_kernels.packed_matmul.case import Case


def packed_matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None = None,
    *,
    grid: Grid,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns `x @ weight.T` in float32, where `weight = (codes - zero) * scale`.

    The kernels expand one tile of the weight at a time, on chip. The weight is rounded to the dtype
    of `x` before it is multiplied. Gradients come from the reference.

    Args:
        x: [..., n], floating-point.
        words: Uint32 [m, ceil(n * bits / 32)].
        scale: [m, groups], or [1, 1] for the whole matrix. The number of groups divides n.
        zero: The codes that stand for 0, in the shape of `scale`. None means 0.
        grid: What the codes are.
        precision: As for `jax.lax.dot_general`.
        implementation: As for `fake_quant`.
    """
    whole = _case(x, words, scale, zero, grid)
    tokens, outputs = math.prod(sharding.shard_shape(x)[:-1]), sharding.shard_shape(words)[0]
    case = dataclasses.replace(whole, tokens=tokens, outputs=outputs)
    obstacle = _obstacle(x, words, case)
    kernel = backend.choose(implementation, case, x, words, scale, obstacle=obstacle)
    options: dict[str, Any] = {"grid": grid, "precision": precision}
    defined: Callable[..., jax.Array] = functools.partial(reference.matmul, **options)
    own: Callable[..., jax.Array]
    is_automatic = backend.is_automatic(implementation)
    if kernel is not None:
        own = functools.partial(_in_kernel, kernel, reference.matmul, options)
    elif is_automatic and not obstacle and cpu.gains(x, words, case):
        own = functools.partial(cpu.matmul, **options)
    else:
        return defined(x, words, scale, zero)

    def batched(size: int, in_axes: Any) -> Callable[..., jax.Array]:
        """A batch of inputs is more tokens, for which another way may be better."""
        again = functools.partial(packed_matmul, **options)
        return jax.vmap(own, in_axes) if jax.tree.leaves(in_axes[1:]) else again

    if not is_automatic:
        return own(x, words, scale, zero)
    return rules.with_derivative(rules.with_batching(own, batched), defined)(x, words, scale, zero)


def expert_matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None,
    chosen: jax.Array,
    *,
    grid: Grid,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> jax.Array | None:
    """`packed_matmul` of each row of `x` with its own expert, or None if no kernel takes the call.

    The caller then has a better way than the reference, which expands every expert.

    Args:
        x: [tokens, n].
        words: [experts, m, words], and `scale` and `zero` have that first axis too.
        chosen: [tokens]. A row whose expert does not exist gets zeros.
    """
    one = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape[1:], each.dtype), (words, scale, zero)
    )
    case = dataclasses.replace(_case(x, one[0], one[1], one[2], grid), experts=len(words))
    is_sharded = any(map(sharding.axes_of, (x, words, scale, chosen)))
    obstacle = "the operands are sharded" if is_sharded else _obstacle(x, words, case)
    kernel = backend.choose(implementation, case, x, words, obstacle=obstacle, is_optional=True)
    if kernel is None:
        return None
    options, chosen = (
        {"grid": grid, "precision": precision},
        jnp.where(chosen < 0, len(words), chosen),
    )
    return _in_kernel(kernel, reference.expert_matmul, options, x, words, scale, zero, chosen)


def _case(x: jax.Array, words: Any, scale: Any, zero: Any, grid: Grid) -> Case:
    n = x.shape[-1]
    if (
        words.shape[1:] != (-(-n * grid.bits // packing.WORD),)
        or scale.ndim != 2
        or scale.shape[0] not in (1, len(words))
        or n % scale.shape[1]
        or (zero is not None and zero.shape != scale.shape)
    ):
        raise ValueError(
            f"Words of shape {words.shape} and scales of shape {scale.shape} do not make a "
            f"{grid.bits}-bit matrix with {n} inputs."
        )
    tokens, group = math.prod(x.shape[:-1]), n // scale.shape[1]
    dtypes = _loadable(scale.dtype), None if zero is None else _loadable(zero.dtype)
    return Case(tokens, n, len(words), grid, group, x.dtype.name, 0, *dtypes)


def _loadable(dtype: Any) -> str:
    """The dtype in which a kernel gets scales or zero points of this one."""
    return dtype.name if dtype.name in ("bfloat16", "float16", "int8") else "float32"


def _obstacle(x: jax.Array, words: jax.Array, case: Case) -> str | None:
    if case.grid.bits not in (2, 4, 8):
        return f"the kernels take codes of 2, 4 or 8 bits, not {case.grid.bits}"
    if case.dtype not in ("float32", "bfloat16", "float16"):
        return f"the kernels take float32, bfloat16 and float16, not {x.dtype}"
    if jax.export.is_symbolic_dim(x.size) or not x.size:
        return f"the kernels take a fixed size above 0, and x has shape {x.shape}"
    if max(x.size, words.size, case.tokens * case.outputs) >= 2**31:
        return "the kernels take arrays of under 2**31 elements"
    if case.group * case.grid.bits % packing.WORD:
        return f"a group of {case.group} codes does not fill whole words"
    if sharding.spec_of(x)[-1] or sharding.spec_of(words)[-1]:
        return "the summed axis is sharded"
    if set(sharding.axes_of(x)) & set(sharding.axes_of(words)):
        return "x and the weight are sharded over the same mesh axis"
    return None


def _in_kernel(
    kernel: Kernel, definition: Any, options: Any, x: jax.Array, words: jax.Array, *rest: Any
) -> jax.Array:
    def for_each_row(groups: jax.Array) -> jax.Array:
        shape = *words.shape[:-1], groups.shape[-1]
        return sharding.broadcast_beside(words, groups.astype(_loadable(groups.dtype)), shape)

    leaves, tree = jax.tree.flatten((x, words, *jax.tree.map(for_each_row, rest[:2]), *rest[2:]))
    operands = jax.tree.unflatten(tree, sharding.vary_together(*leaves))
    return backend.run(kernel, definition, _launch, *operands, **options)


def _launch(kernel: Callable[..., jax.Array], x: jax.Array, words: jax.Array, *rest: Any) -> Any:
    def on_shard(x: jax.Array, *weight: Any) -> jax.Array:
        return kernel(x.reshape(-1, x.shape[-1]), *weight).reshape(*x.shape[:-1], -1)

    spec = jax.P(*tuple(sharding.spec_of(x))[:-1], sharding.spec_of(words)[0])
    return sharding.per_shard(on_shard, spec, x, words, *rest)
