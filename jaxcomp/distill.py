"""Distillation: a frozen float model, the loss against it, and a reader to run it on a data set."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core import FrozenDict

from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.quant_tree import has_quantizers

_AHEAD = 2  # batches that are in flight while the next is read


def distillation_loss(
    logits: jax.Array, teacher_logits: jax.Array, temperature: float = 1.0
) -> jax.Array:
    """Returns the cross-entropy from the teacher's softmax to the student's, over the last axis.

    Like optax's losses it gives one value for each example. It reads no label, computes in float32,
    and passes no gradient to the teacher. Both sets of logits are divided by `temperature`, and the
    loss is multiplied by its square, which keeps the gradient's size.

    Examples:
      >>> loss = jaxcomp.distillation_loss(apply(params, x), teacher(x)).mean()
    """
    check_pair(logits, teacher_logits)
    if isinstance(temperature, int | float) and not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}.")
    own, theirs = (jnp.asarray(x, jnp.float32) / temperature for x in (logits, teacher_logits))
    targets = jax.lax.stop_gradient(jax.nn.softmax(theirs))
    return temperature**2 * optax.losses.safe_softmax_cross_entropy(own, targets)


@jax.tree_util.register_pytree_node_class
class Teacher:
    """A frozen copy of a model, less any quantizers. Call it on a batch, or `predict` a data set.

    It is a pytree, so pass it to a jitted step as an argument. Make it before training begins, and
    from the same starting weights when you resume.

    Args:
      apply: `apply(params, *inputs)`, which returns logits, in evaluation mode.
      params: its parameters. If they come from `fake_quantize`, the teacher is the float model
        that they hold. The copy of an NNX module is put in evaluation mode.

    Examples:
      >>> teacher = jaxcomp.Teacher(apply, params)
      >>> logits = teacher.predict(x, batch_size=256)
    """

    def __init__(self, apply: Callable[..., Any], params: Any) -> None:
        floats = jax.tree.map(without_quantizers, params, is_leaf=_is_quantized)
        # A copy, since the training step may donate the originals.
        self._apply, self._params = apply, in_evaluation_mode(jax.tree.map(jnp.array, floats))

    def __call__(self, *inputs: Any, **kwargs: Any) -> jax.Array:
        return jax.lax.stop_gradient(self._apply(self._params, *inputs, **kwargs))

    def predict(
        self,
        inputs: Any,
        *,
        size: int | None = None,
        batch_size: int = 256,
        sharding: jax.NamedSharding | None = None,
    ) -> np.ndarray:
        """Returns the logits of every example on the host, to use where inputs are not augmented.

        The arguments are those of `coreset.Coreset`. `size` is needed if `inputs` is a function.
        """
        reader = Reader.of(inputs, size, batch_size, sharding)
        return reader.map(reader.compile(_predict), self)

    def tree_flatten(self) -> tuple[tuple[Any], Callable[..., Any]]:
        return (self._params,), self._apply

    @classmethod
    def tree_unflatten(cls, apply: Callable[..., Any], children: tuple[Any]) -> "Teacher":
        teacher = object.__new__(cls)
        teacher._apply, (teacher._params,) = apply, children
        return teacher


def _predict(teacher: Teacher, arguments: tuple[Any, ...], _: Any) -> jax.Array:
    return teacher(*arguments)


@functools.singledispatch
def without_quantizers(node: PyTree) -> PyTree:
    """Returns the float model that a node holds. A class that holds quantizers registers itself."""
    if isinstance(node, dict | FrozenDict):
        return {**node, "quant": {}}
    if isinstance(node, Mapping):
        raise TypeError("With NNX, pass the module: Teacher(lambda model, x: model(x), model).")
    return node


def _is_quantized(node: PyTree) -> bool:
    return has_quantizers(node) or type(node) in without_quantizers.registry


def check_pair(logits: Any, teacher_logits: Any) -> None:
    """Checks that two models' logits can be compared."""
    shape, theirs = np.shape(logits), np.shape(teacher_logits)
    if shape != theirs:
        raise ValueError(f"logits are {shape}, but the teacher's are {theirs}.")
    if shape[-1:] == (1,):
        raise ValueError(
            f"logits of shape {shape} have one class, whose softmax is always 1. For a binary "
            "head, put a column of zeros before them."
        )


@dataclasses.dataclass(frozen=True)
class Reader:
    """Runs a function over a data set in batches of one size, on one device or on a mesh.

    Attributes:
      inputs: an array, a tuple or tree of arrays, or a function from indices to a batch.
      size: the number of examples.
      batch_size: a multiple of the devices that share a batch. The last batch is padded to it.
      sharding: that of a batch's first axis, or None for one device.
    """

    inputs: Any
    size: int
    batch_size: int
    sharding: jax.NamedSharding | None

    @classmethod
    def of(cls, inputs: Any, size: int | None, batch_size: int, sharding: Any) -> "Reader":
        if not callable(inputs):
            if isinstance(inputs, list) or not all(map(np.ndim, jax.tree.leaves(inputs))):
                raise TypeError(
                    "inputs must be an array with a row for each example, a tuple or dict of such "
                    f"arrays, or a function from indices to a batch, not {type(inputs).__name__}."
                )
            lengths = {len(leaf) for leaf in jax.tree.leaves(inputs)}
            if len(lengths := lengths | ({size} if size is not None else set())) != 1:
                raise ValueError(f"The inputs and labels differ in length: {sorted(lengths)}.")
            size, inputs = lengths.pop(), jax.tree.map(_unsharded, inputs)
        if size is None:
            raise ValueError("inputs is a function, so pass the number of examples as size=.")
        if size < 1 or batch_size < 1:
            raise ValueError(
                f"There are {size} examples in batches of {batch_size}; need 1 or more."
            )
        if not isinstance(sharding, jax.NamedSharding | None):
            raise TypeError('sharding must be a NamedSharding, such as (mesh, P("data")).')
        parts = 1
        if sharding:
            parts = math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(sharding.spec[:1]))
            sharding = sharding.update(spec=jax.P(*sharding.spec[:1]))
        return cls(inputs, size, parts * math.ceil(min(batch_size, size) / parts), sharding)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Jits a function so that every process gets all of its results."""
        if self.sharding is None:
            return jax.jit(function)
        return jax.jit(function, out_shardings=self.sharding.update(spec=jax.P()))

    def map(self, compiled: Callable[..., Any], held: Any, columns: Any = ()) -> Any:
        """Joins `compiled(held, arguments, rows of columns)` over all batches, on the host."""
        if self.sharding is None:
            held = jax.device_put(held)  # Or NumPy parameters would be sent with every batch.
        joined = None
        for start, found in self._results(compiled, held, columns):
            if joined is None:
                joined = jax.tree.map(lambda x: np.empty((self.size, *x.shape[1:]), x.dtype), found)
            for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(found), strict=True):
                whole[start : start + self.batch_size] = np.asarray(part)[: self.size - start]
        return joined

    def _results(self, compiled: Any, held: Any, columns: Any) -> Iterator[tuple[int, Any]]:
        waiting: collections.deque[tuple[int, Any]] = collections.deque()
        own = np.arange(self.batch_size)
        if self.sharding:
            slices = self.sharding.addressable_devices_indices_map(own.shape).values()
            own = np.unique(np.concatenate([own[index] for index in slices if index]))
        for start in range(0, self.size, self.batch_size):
            indices = np.minimum(start + own, self.size - 1)  # The last example pads the end.
            distinct, places = np.unique(indices, return_inverse=True)  # HDF5 takes no repeats.
            batch = self.inputs(distinct) if callable(self.inputs) else _rows(self.inputs, distinct)
            batch = batch if len(distinct) == len(indices) else _rows(batch, places)
            both = batch if isinstance(batch, tuple) else (batch,), _rows(columns, indices)
            if self.sharding:
                both = jax.make_array_from_process_local_data(self.sharding, jax.device_get(both))
            waiting.append((start, compiled(held, *both)))
            if len(waiting) > _AHEAD:
                yield waiting.popleft()
        yield from waiting


def _rows(tree: Any, indices: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def _unsharded(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1 else leaf


def in_evaluation_mode(params: Any) -> Any:
    """Returns a tree in which each NNX module is a copy, with no dropout or batch statistics."""

    def is_module(node: Any) -> bool:
        return hasattr(type(node), "eval")

    copy = jax.tree.map(lambda leaf: leaf, params)
    for module in filter(is_module, jax.tree.leaves(copy, is_leaf=is_module)):
        module.eval()
    return copy
