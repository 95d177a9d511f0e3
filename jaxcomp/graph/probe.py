"""Compares versions of a model by their response to made-up inputs.

Activations stay float here, since a last-bit difference on a tie would move one by a whole step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.evaluate import evaluate
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Graph, trace, walk


def precisely(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a function under jit, with full float32 products on every platform."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(function)(*arguments)


def _still(run: Callable[..., list[jax.Array]], operands: list[Any]) -> list[jax.Array]:
    # This reads as a uniform draw of 1/16, at which dropout keeps everything.
    return [jnp.full_like(bits, 1 << (8 * bits.dtype.itemsize - 4)) for bits in run(operands)]


def response(model: Compressed, params: PyTree, example: Inputs) -> np.ndarray:
    """Returns the model's output on the probe as one vector, without any updated state.

    Random draws are replaced by a constant, so that the response does not depend on the streams.
    """

    def with_dense(dense: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        return model.run(dense, Inputs(args, kwargs), {})

    def call(params: PyTree, arrays: list[Any]) -> Any:
        dense = model.dense(params)
        graph = trace(with_dense, dense, example.with_arrays(arrays))
        hooks = {node: _still for node, _ in walk(graph.nodes) if node.primitive == "random_bits"}
        return evaluate(graph, [*jax.tree.leaves(dense), *arrays], {}, hooks)

    updates = model.analyse(model.split(params)[0], example).graph.state_outputs(model.state)
    leaves = jax.tree.leaves(precisely(call, params, example.probe().arrays()))
    return as_vector([leaf for position, leaf in enumerate(leaves) if position not in updates])


def as_vector(outputs: PyTree) -> np.ndarray:
    """Joins the finite part of the float outputs. Integers, such as an argmax, may flip on ties."""
    floats = [x for x in jax.tree.leaves(outputs) if jnp.issubdtype(x.dtype, jnp.floating)]
    joined = np.concatenate([np.zeros(0), *(hosts.whole(x).astype(float).ravel() for x in floats)])
    return np.nan_to_num(joined, posinf=0, neginf=0)


def tolerance(graph: Graph) -> float:
    """Returns the relative difference that rounding alone may cause in this model."""
    dtypes = {value.dtype for node, _ in walk(graph.nodes) for value in node.outputs}
    return 0.1 if dtypes & {np.dtype(jnp.bfloat16), np.dtype(jnp.float16)} else 2e-3


def agree(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return first.shape == second.shape and bool(
        np.linalg.norm(first - second) <= tolerance * np.linalg.norm(first) + 1e-6
    )
