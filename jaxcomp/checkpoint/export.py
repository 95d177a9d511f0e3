"""Writes a model as one file that runs without its code."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint import program_file, stablehlo
from jaxcomp.checkpoint.locations import Location, locate
from jaxcomp.checkpoint.signature import Signature
from jaxcomp.graph import hosts
from jaxcomp.graph.compressed import as_compressed
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply
from jaxcomp.qat.quantizers import pack


def export(
    path: Location,
    apply: Apply,
    params: PyTree,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_batch: bool = True,
    shapes: str | Sequence[str | None] | None = None,
    stateful: bool | Mapping[str, str] = False,
    state: Any = None,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    embed_weights: bool | None = None,
) -> dict[str, np.ndarray] | None:
    """Writes one file that holds the program and its weights. Packed weights stay packed.

    A name that ends in ".onnx" gives ONNX, which is run and compared with the model first. Any
    other gives StableHLO for CPU, CUDA and TPU. To run that, JAX is all that is needed:

        model = jax.export.deserialize(bytearray(Path(path).read_bytes()))
        model.call(x)

    With several processes, all of them must call this, and the first writes the file.

    Args:
      path: the file, local or in a `gs://` or `s3://` bucket. An earlier one is replaced once the
        new one has been read back.
      apply: the model.
      params: its parameters.
      *inputs: an example of the arrays that the exported function will take, or one `Call`.
      kwargs: keyword arguments for `apply`, which are fixed in the file.
      dynamic_batch: let the first axis of all inputs and outputs take any size. The model must then
        treat examples independently. With `shapes` or `stateful`, only named axes are dynamic.
      shapes: names for the axes that take any size, for each input or for all of them: "batch,
        length" or "batch, 32*h, 32*w, _". `_` and `...` keep the example's sizes.
      stateful: whether the state that the call updates, such as a cache, goes in and out. The
        function is then `(*inputs, state) -> (output, state)`. To name axes of that state, give
        shapes by pattern: `{"cached_*": "batch, ..."}`.
      state: a mask that marks running state, if no earlier verb was told.
      calibration: for ONNX, tuples of inputs. They set 8-bit ranges for the results of quantized
        convolutions, without which a runtime computes some of those in float.
      embed_weights: for StableHLO, whether the weights are constants of the program, which by
        default they are up to its limit of 2 GiB. Otherwise they follow it in the file, and the
        call is `model.call(x, weights=list(np.lib.npyio.NpzFile(path).values()))`.

    Returns:
      With `stateful`, the state to start from, by name.

    Examples:
      >>> jaxcomp.export("model.onnx", apply, params, x)
    """
    file = locate(path, "export", ["gs", "s3"])
    model = as_compressed("export", apply, params, state)
    model = dataclasses.replace(model, implementation="reference")  # Only that is portable.
    example = Inputs.example("export", inputs, kwargs)
    if example.is_several:
        raise TypeError("A file holds one function, so export each Call to a file of its own.")
    if not all(map(is_array, jax.tree.leaves(example.args))):
        raise TypeError("The exported function takes arrays only. Pass other arguments in kwargs=.")
    if file.is_dir():
        raise IsADirectoryError(f"{path} is a folder. export writes one file.")
    if is_onnx := file.suffix.lower() == ".onnx":
        if embed_weights is False:
            raise ValueError("embed_weights is for StableHLO. An ONNX file holds its weights.")
        try:
            from jaxcomp.checkpoint.onnx import model as onnx_model
        except ImportError as error:
            raise ImportError('Writing ONNX needs pip install "jaxcomp[onnx]".') from error
        params = pack(model, params)[1] if model.quantized else params
        example = example.map(lambda x: hosts.whole(x) if hosts.is_spread(x) else x)
    elif calibration is not None:
        raise ValueError('calibration is for ONNX, which a name that ends in ".onnx" gives.')
    embedded = is_onnx or stablehlo.embeds(params, embed_weights)
    signature = Signature.of(
        model, params, example, dynamic_batch=dynamic_batch, shapes=shapes, stateful=stateful
    )
    params = jax.tree.map(_for_first_host, params)
    with hosts.together(), jax.set_mesh(None):
        if jax.process_index() == 0 and is_onnx:
            program_file.write(file, onnx_model.serialized(model, params, signature, calibration))
        elif jax.process_index() == 0:
            program_file.write(file, *stablehlo.serialized(model, params, signature, embedded))
    return signature.example[-1] if stateful else None


def _for_first_host(leaf: Any) -> Any:
    """Gathers a leaf, which the other hosts let go of."""
    if not isinstance(leaf, jax.Array):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(hosts.whole(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    values = hosts.whole(leaf)
    return None if jax.process_index() else values
