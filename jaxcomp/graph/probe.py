"""Compares versions of a model by their response to made-up inputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.model import Compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Graph


def precisely(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a function under jit, with full float32 products on every platform."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(function)(*arguments)


def without_input_rounding(model: Compressed, params: PyTree, inputs: Inputs) -> Any:
    """Calls the model with float activations, which a last-bit difference cannot move a step."""
    return model.run(model.dense(params), inputs, {})


def response(model: Compressed, params: PyTree, example: Inputs) -> np.ndarray:
    """Returns the model's output on the probe as one vector, without any updated state."""

    def call(params: PyTree, arrays: list[Any]) -> Any:
        return without_input_rounding(model, params, example.with_arrays(arrays))

    updates = model.analyse(model.split(params)[0], example).graph.state_outputs(model.state)
    leaves = jax.tree.leaves(precisely(call, params, example.probe().arrays()))
    return as_vector([leaf for position, leaf in enumerate(leaves) if position not in updates])


def as_vector(outputs: PyTree) -> np.ndarray:
    """Joins the finite part of the float outputs. Integers, such as an argmax, may flip on ties."""
    floats = [x for x in jax.tree.leaves(outputs) if jnp.issubdtype(x.dtype, jnp.floating)]
    joined = np.concatenate([np.zeros(0), *(np.asarray(x, float).ravel() for x in floats)])
    return np.nan_to_num(joined, posinf=0, neginf=0)


def tolerance(graph: Graph) -> float:
    """Returns the relative difference that rounding alone may cause in this model."""
    dtypes = {value.dtype for node in graph.operations() for value in node.outputs}
    return 0.1 if dtypes & {np.dtype(jnp.bfloat16), np.dtype(jnp.float16)} else 2e-3


def agree(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return first.shape == second.shape and bool(
        np.linalg.norm(first - second) <= tolerance * np.linalg.norm(first) + 1e-6
    )
