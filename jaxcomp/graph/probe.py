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


def without_input_rounding(model: Compressed, inputs: Inputs) -> Callable[..., Any]:
    """Returns the model as a function of params and input arrays.

    Activations stay float, since a last-bit difference on a tie would move one by a whole step.
    """
    return lambda params, arrays: model.run(model.dense(params), inputs.with_arrays(arrays), {})


def response(model: Compressed, params: PyTree, example: Inputs) -> list[np.ndarray]:
    """Returns the leaves of the model's output on the probe."""
    call = without_input_rounding(model, example)
    return jax.tree.leaves(precisely(call, params, example.probe().arrays()))


def as_vector(outputs: list[Any]) -> np.ndarray:
    """Joins the finite part of the float outputs. Integers, such as an argmax, may flip on ties."""
    floats = [np.ravel(x).astype(float) for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]
    return np.nan_to_num(np.concatenate([np.zeros(0), *floats]), posinf=0, neginf=0)


def tolerance(graph: Graph) -> float:
    """Returns the relative difference that rounding alone may cause in this model."""
    dtypes = {value.dtype for node in graph.operations() for value in node.outputs}
    return 0.1 if dtypes & {np.dtype(jnp.bfloat16), np.dtype(jnp.float16)} else 2e-3


def agree(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return first.shape == second.shape and bool(
        np.linalg.norm(first - second) <= tolerance * np.linalg.norm(first) + 1e-6
    )
