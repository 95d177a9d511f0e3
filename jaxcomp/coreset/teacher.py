"""Distillation: a frozen float model, and the loss against its predictions."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core import FrozenDict

from jaxcomp.coreset.reading import Reader, check_pair, in_evaluation_mode
from jaxcomp.graph.compressed import has_quantizers


def distillation_loss(
    logits: jax.Array, teacher_logits: jax.Array, temperature: float = 1.0
) -> jax.Array:
    """Returns the cross-entropy from the teacher's softmax to the student's, over the last axis.

    Like optax's losses it gives one value for each example. It reads no label, computes in float32,
    and passes no gradient to the teacher. Both sets of logits are divided by `temperature`, and the
    loss is multiplied by its square, which keeps the gradient's size.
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
    """

    def __init__(self, apply: Callable[..., Any], params: Any) -> None:
        floats = jax.tree.map(_without_quantizers, params, is_leaf=_is_quantized)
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


def _is_quantized(node: Any) -> bool:
    return has_quantizers(node) or hasattr(type(node), "_without_quantizers")


def _without_quantizers(node: Any) -> Any:
    if isinstance(node, dict | FrozenDict):
        return {**node, "quant": {}}
    if isinstance(node, Mapping):
        raise TypeError("With NNX, pass the module: Teacher(lambda model, x: model(x), model).")
    return node._without_quantizers() if _is_quantized(node) else node


def split(teacher: Any, size: int) -> tuple[Teacher | None, np.ndarray | None]:
    """Returns a teacher that must be run, or else its cached logits."""
    if teacher is None or isinstance(teacher, Teacher):
        return teacher, None
    if not isinstance(teacher, np.ndarray | jax.Array):
        raise TypeError(
            f"teacher takes a jaxcomp.Teacher or its logits, not a {type(teacher).__name__}."
        )
    if teacher.ndim != 2 or len(teacher) != size:
        raise ValueError(f"The teacher's logits are {teacher.shape}, not ({size}, classes).")
    logits = np.asarray(teacher)
    first = logits[:1024].astype(np.float32)
    if (first >= 0).all() and np.allclose(first.sum(1), 1, atol=0.01):
        raise ValueError("The teacher's rows are probabilities. Pass their logarithms.")
    return None, logits
