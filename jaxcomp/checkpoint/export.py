"""Writes a model as StableHLO, which runs without its code."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxcomp.graph import probe
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.model import Compressed, as_compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply

_CURE = "Pass dynamic_batch=False to fix the shapes of the example."


def export(
    path: str | os.PathLike[str],
    apply: Apply,
    params: PyTree,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_batch: bool = True,
) -> None:
    """Writes one file that holds the program and its weights, for CPU, CUDA and TPU.

    Packed weights stay packed. To run it, JAX is all that is needed:

        model = jax.export.deserialize(bytearray(Path(path).read_bytes()))
        model.call(x)

    Args:
      path: the file. An earlier one is replaced only when the new one is complete.
      apply: the model.
      params: its parameters.
      *inputs: an example of the arrays that the exported function will take.
      kwargs: keyword arguments for `apply`, which are fixed in the file.
      dynamic_batch: let the first axis of all inputs and outputs take any size. The model must then
        treat examples independently.
    """
    # Only the reference is portable.
    model = dataclasses.replace(as_compressed("export", apply, params), implementation="reference")
    example = Inputs.example("export", inputs, None).abstract()
    if not all(map(is_array, jax.tree.leaves(inputs))):
        raise TypeError("The exported function takes arrays only. Pass other arguments in kwargs=.")
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. export writes one file.")
    fixed, params = dict(kwargs or {}), jax.device_get(params)

    def function(*args: Any) -> Any:
        return model(jax.tree.map(jnp.asarray, params), *args, **fixed)

    if dynamic_batch:
        _check_independence(model, params, example, fixed)
        function = _per_example(function)
        (batch,) = jax.export.symbolic_shape("batch")
        example = example.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype))
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*example.args)
    _write(Path(path), exported.serialize())


def _per_example(function: Callable[..., Any]) -> Callable[..., Any]:
    """Maps the batch-1 program over the batch, so that no model has to handle a symbolic size."""

    def first(output: jax.Array) -> jax.Array:
        if output.shape[:1] != (1,):
            raise ValueError(f"An output of shape {output.shape} has no batch axis. {_CURE}")
        return output[0]

    def one(*args: Any) -> Any:
        return jax.tree.map(first, function(*jax.tree.map(lambda x: jnp.expand_dims(x, 0), args)))

    return jax.vmap(one)


def _check_independence(
    model: Compressed, params: PyTree, example: Inputs, kwargs: dict[str, Any]
) -> None:
    sizes = {x.shape[:1] for x in example.arrays()}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(f"The inputs do not share a first axis. {_CURE}")
    few = example.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape[1:]), x.dtype)).probe()

    def both(params: PyTree, args: tuple[Any, ...]) -> tuple[Any, Any]:
        def function(*args: Any) -> Any:
            return model.run(model.dense(params), Inputs(args, kwargs), {})

        return function(*args), _per_example(function)(*args)

    together, apart = (probe.as_vector(x) for x in probe.precisely(both, params, few.args))
    graph = model.analyse(model.split(params)[0], Inputs(few.args, kwargs)).graph
    if not probe.agree(together, apart, probe.tolerance(graph)):
        raise ValueError(
            "The model's output for one example depends on the others, as with BatchNorm in "
            f"training mode or an input without a batch axis. {_CURE}"
        )


def _write(path: Path, data: bytearray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(data)
        draft.replace(path)
