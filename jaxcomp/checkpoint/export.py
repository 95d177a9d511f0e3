"""Writes a model as StableHLO, which runs without its code."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint import program_file
from jaxcomp.checkpoint.locations import Location, locate
from jaxcomp.graph import hosts, probe
from jaxcomp.graph.compressed import Compressed, as_compressed
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply

_CURE = "Pass dynamic_batch=False to fix the shapes of the example."
# A serialized program holds 2 GiB, of which its operations need some.
_MOST_EMBEDDED = (1 << 31) - (1 << 24)


def export(
    path: Location,
    apply: Apply,
    params: PyTree,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_batch: bool = True,
    embed_weights: bool | None = None,
) -> None:
    """Writes one file that holds the program and its weights, for CPU, CUDA and TPU.

    Packed weights stay packed. To run it, JAX is all that is needed:

        model = jax.export.deserialize(bytearray(Path(path).read_bytes()))
        model.call(x)

    With several processes, all of them must call this, and the first writes the file.

    Args:
      path: the file, local or in a `gs://` or `s3://` bucket. An earlier one is replaced once the
        new one has been read back.
      apply: the model.
      params: its parameters.
      *inputs: an example of the arrays that the exported function will take.
      kwargs: keyword arguments for `apply`, which are fixed in the file.
      dynamic_batch: let the first axis of all inputs and outputs take any size. The model must then
        treat examples independently.
      embed_weights: whether the weights are constants of the program, which by default they are
        up to its limit of 2 GiB. Otherwise they follow it in the file, and the call is
        `model.call(x, weights=list(np.lib.npyio.NpzFile(path).values()))`.

    Examples:
      >>> jaxcomp.export("model.bin", apply, params, x)
    """
    file = locate(path, "export", ["gs", "s3"])
    # Only the reference is portable.
    model = dataclasses.replace(as_compressed("export", apply, params), implementation="reference")
    example = Inputs.example("export", inputs, None).abstract()
    if not all(map(is_array, jax.tree.leaves(inputs))):
        raise TypeError("The exported function takes arrays only. Pass other arguments in kwargs=.")
    if file.is_dir():
        raise IsADirectoryError(f"{path} is a folder. export writes one file.")
    fixed = dict(kwargs or {})
    embedded = _choose_embedding(params, embed_weights)
    if dynamic_batch:
        _check_independence(model, params, example, fixed)
        (batch,) = jax.export.symbolic_shape("batch")
        example = example.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype))

    leaves, tree = jax.tree.flatten(params)
    leaves = [_for_first_host(leaf) for leaf in leaves]
    passed = {} if embedded else {i: _raw(x) for i, x in enumerate(leaves) if _fills_bytes(x)}

    def function(*args: Any, weights: list[jax.Array] | None = None) -> Any:
        given = {
            i: x.view(jax.typeof(leaves[i]).dtype)
            for i, x in zip(passed, weights or [], strict=True)
        }
        own = jax.tree.unflatten(tree, [jnp.asarray(given.get(i, x)) for i, x in enumerate(leaves)])

        def call(*args: Any) -> Any:
            return model(own, *args, **fixed)

        return (_per_example(call) if dynamic_batch else call)(*args)

    with hosts.together(), jax.set_mesh(None):
        if jax.process_index() == 0:
            weights = list(passed.values())
            exporter = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
            exported = exporter(*example.args, **({} if embedded else {"weights": weights}))
            program_file.write(file, exported.serialize(), weights)


def _choose_embedding(params: PyTree, asked: bool | None) -> bool:
    size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(params))
    if size <= _MOST_EMBEDDED or asked is False:
        return asked is not False
    cause = f"A program holds 2 GiB, and these weights take {size / 2**30:.2f}."
    if asked:
        raise ValueError(f"{cause} Pass embed_weights=False.")
    warnings.warn(
        f"{cause} They follow it in the file, so call it as "
        "model.call(x, weights=list(np.lib.npyio.NpzFile(path).values())).",
        stacklevel=3,
    )
    return False


def _for_first_host(leaf: Any) -> Any:
    """Gathers a leaf, which the other hosts let go of."""
    if not isinstance(leaf, jax.Array):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(hosts.whole(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    values = hosts.whole(leaf)
    return None if jax.process_index() else values


def _fills_bytes(leaf: Any) -> bool:
    """Whether a leaf is an array that NumPy and XLA lay out alike, unlike keys and int4."""
    return isinstance(leaf, np.ndarray) and jax.dtypes.itemsize_bits(leaf.dtype) >= 8


def _raw(array: np.ndarray) -> np.ndarray:
    """Shows a dtype that .npy files have no name for, such as bfloat16, as unsigned integers."""
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")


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

    outputs = jax.tree.map(hosts.whole, probe.precisely(both, params, few.args))
    together, apart = map(probe.as_vector, outputs)
    graph = model.analyse(model.split(params)[0], Inputs(few.args, kwargs)).graph
    if not probe.agree(together, apart, probe.tolerance(graph)):
        raise ValueError(
            "The model's output for one example depends on the others, as with BatchNorm in "
            f"training mode or an input without a batch axis. {_CURE}"
        )
