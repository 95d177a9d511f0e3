"""A GPTQ block, over whichever back end suits the call."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_kernels import backend, sharding
from pallas_kernels.backend import Implementation
from pallas_kernels.gptq_block import reference
from pallas_kernels.gptq_block.case import Case
from pallas_kernels.grids import Grid

MAX_COLUMNS = 128


def gptq_block(
    weight: jax.Array,
    carried: jax.Array,
    feedback: jax.Array,
    scale: jax.Array,
    zero: jax.Array,
    *,
    grid: Grid,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns the codes of a block of columns, as float32 [columns, outputs].

    Column j is `weight[j] + carried[j] + feedback[j, :j] @ error[:j]`, rounded to the grid, where
    `error = weight - (codes - zero) * scale`. Outputs are independent, and may be sharded.

    Args:
        weight: Float32 [columns, outputs], as are `carried`, `scale` and `zero`.
        carried: What each column inherits from earlier blocks.
        feedback: Float32 [columns, columns]. Only what lies below the diagonal is read.
        scale: The step of each weight.
        zero: The code that stands for 0.
        grid: The codes to choose from.
        implementation: As for `fake_quant`.
    """
    operands = [jnp.asarray(each) for each in (weight, carried, feedback, scale, zero)]
    shapes = [operand.shape for operand in operands]
    tile, square = weight.shape, weight.shape[:1] * 2
    if len(tile) != 2 or shapes != [tile, tile, square, tile, tile]:
        raise ValueError(f"gptq_block takes four [b, m] arrays and a [b, b] one, not {shapes}.")
    if any(operand.dtype != jnp.float32 for operand in operands):
        raise TypeError("gptq_block takes float32 arrays.")
    obstacle = None
    if len(weight) > MAX_COLUMNS:
        obstacle = f"the kernels take up to {MAX_COLUMNS} columns, not {len(weight)}"
    elif sharding.spec_of(weight)[0] or sharding.axes_of(feedback):
        obstacle = "the columns are sharded"
    case = Case(tile[0], tile[1], grid)
    chosen = backend.choose(implementation, case, *operands, obstacle=obstacle)
    operands = sharding.vary_together(*operands)
    return backend.run(chosen, reference.solve, _launch, *operands, grid=grid)


def _launch(kernel: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    return sharding.per_shard(kernel, sharding.spec_of(operands[0]), *operands)
