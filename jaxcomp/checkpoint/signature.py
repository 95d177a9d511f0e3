"""What an exported function takes and returns: its dynamic axes, and the state that it carries."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts, paths, probe, symbolic
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.evaluate import take
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.paths import PyTree

_HINT = "Pass dynamic_batch=False to fix the shapes of the example, or name its axes in shapes=."
Shapes = str | Sequence[Any] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """The arguments of an exported function. With state, the last is a dict of that.

    Attributes:
      example: values for them.
      abstract: their shapes, which may be symbolic.
      sizes: that of each dynamic axis in the example.
      kwargs: the model's keyword arguments, which are fixed.
      state: for each entry of the dict, its leaf and its position among the model's outputs.
      per_example: whether the model runs on one example at a time.
    """

    example: tuple[Any, ...]
    abstract: tuple[Any, ...]
    sizes: dict[str, int]
    kwargs: dict[str, Any]
    state: dict[str, tuple[str, int]]
    per_example: bool

    @classmethod
    def of(
        cls,
        model: Compressed,
        params: PyTree,
        inputs: Inputs,
        *,
        dynamic_batch: bool,
        shapes: Shapes,
        stateful: bool | Mapping[str, str],
    ) -> Self:
        args, specs = inputs.args, _for_each(shapes, len(inputs.args))
        state: dict[str, tuple[str, int]] = {}
        if stateful:
            state, values = _updated_state(model, params, inputs)
            patterns = stateful if isinstance(stateful, Mapping) else {}
            named = {n: spec for x, spec in patterns.items() for n in paths.matching(x, values)}
            args, specs = (*args, values), (*specs, {name: named.get(name) for name in values})
        per_example = dynamic_batch and shapes is None and not stateful
        if per_example:
            _check_independence(model, params, inputs)
            specs = ("batch, ...",) * len(args)
        abstract, sizes = _symbolic(Inputs(args, {}).abstract().args, specs)
        return cls(args, abstract, sizes, inputs.kwargs, state, per_example)

    def on(self, model: Compressed, params: PyTree) -> Callable[..., Any]:
        """Returns what is exported, for a pair."""
        weights, scalars = model.split(params)
        return self.function(
            lambda state, inputs: inputs.given_to(
                model, model.join(paths.replace(weights, state), scalars)
            )
        )

    def function(self, call: Callable[[dict[str, Any], Inputs], Any]) -> Callable[..., Any]:
        """Returns what is exported, given the model as a function of new leaves and its inputs."""

        def plain(*args: Any) -> Any:
            with symbolic.standing_for(self.sizes):
                if not self.state:
                    return call({}, Inputs(args, self.kwargs))
                leaves = {self.state[name][0]: x for name, x in args[-1].items()}
                result = call(leaves, Inputs(args[:-1], self.kwargs))
            outputs = jax.tree.leaves(result)
            return result[0], {name: outputs[place] for name, (_, place) in self.state.items()}

        return _per_example(plain) if self.per_example else plain


def _for_each(shapes: Shapes, count: int) -> tuple[Any, ...]:
    specs = (shapes,) * count if isinstance(shapes, str | None) else tuple(shapes)
    if len(specs) != count:
        raise ValueError(f"shapes has {len(specs)} entries for {count} inputs. None fixes one.")
    return specs


def _symbolic(args: tuple[Any, ...], specs: tuple[Any, ...]) -> tuple[Any, dict[str, int]]:
    try:
        abstract = jax.export.symbolic_args_specs(args, specs)
        arrays = zip(jax.tree.leaves(abstract), jax.tree.leaves(args), strict=True)
        if uneven := [b.shape for a, b in arrays if a.ndim != b.ndim]:
            raise ValueError(f"one does not fit {uneven[0]}.")
    except (AssertionError, ValueError) as error:
        raise ValueError(
            f'A shape names the axes of an input, as in "batch, length, _" or "batch, ...": {error}'
        ) from error
    axes = ([size for x in jax.tree.leaves(each) for size in x.shape] for each in (abstract, args))
    pairs = [*zip(*axes, strict=True)]
    sizes: dict[str, int] = {}
    for size, given in pairs:
        if found := symbolic.line(size):
            sizes.setdefault(found[0], (given - found[2]) // found[1])
    for size, given in pairs:
        if not symbolic.variables(size) <= sizes.keys() or symbolic.number(size, sizes) != given:
            raise ValueError(f"An axis of the example has the size {given}, which is not {size}.")
    return abstract, sizes


def _updated_state(
    model: Compressed, params: PyTree, inputs: Inputs
) -> tuple[dict[str, tuple[str, int]], dict[str, Any]]:
    """Returns `Signature.state`, and the values, cut as the model's first call would cut them."""
    weights = model.split(params)[0]
    analysis, leaves = model.analyse(weights, inputs), paths.flatten(weights)
    graph, kept, state, values = analysis.graph, analysis.kept(), {}, {}
    updates = graph.state_outputs(model.state)
    if updates:
        output, new_state = graph.output_shapes
        for place, name in enumerate(paths.flatten(new_state), len(jax.tree.leaves(output))):
            if (leaf := updates.get(place)) is None:
                raise ValueError(f"The call makes {name}, which the model's state does not have.")
            if graph.source(graph.outputs[place]) is not graph.leaves[leaf]:
                state[name] = leaf, place
                values[name] = take(jnp.asarray(leaves[leaf]), kept.get(graph.leaves[leaf], {}))
    if not state:
        raise ValueError(
            "stateful is set, but the call updates no state. A function marks that with state=, "
            "and returns (output, new_state)."
        )
    for name, x in values.items():
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise ValueError(f"The call draws from {name}. Export the model in evaluation mode.")
    return state, {name: np.asarray(hosts.whole(values[name])) for name in sorted(values)}


def _per_example(function: Callable[..., Any]) -> Callable[..., Any]:
    """Maps the batch-1 program over the batch, so that no model has to handle a symbolic size."""

    def first(output: jax.Array) -> jax.Array:
        if output.shape[:1] != (1,):
            raise ValueError(f"An output of shape {output.shape} has no batch axis. {_HINT}")
        return output.reshape(output.shape[1:])

    def one(*args: Any) -> Any:
        return jax.tree.map(first, function(*jax.tree.map(lambda x: jnp.expand_dims(x, 0), args)))

    return jax.vmap(one)


def _check_independence(model: Compressed, params: PyTree, example: Inputs) -> None:
    arrays, kwargs = Inputs(example.args, {}), example.kwargs
    sizes = {x.shape[:1] for x in arrays.arrays()}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(f"The inputs do not share a first axis. {_HINT}")
    few = arrays.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape[1:]), x.dtype)).probe()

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
            f"training mode or an input without a batch axis. {_HINT}"
        )
