"""Small models, and the few things that many tests do to them."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.graph.pruning.groups import grouping_of


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def mlp_params(*sizes, seed=0):
    return {
        f"fc{i}": {"w": normal(seed + i, n, m) / np.float32(n**0.5), "b": 0.1 * normal(seed + 9, m)}
        for i, (n, m) in enumerate(itertools.pairwise(sizes), 1)
    }


def mlp(params, x, activation=jax.nn.relu):
    for i in range(1, len(params) + 1):
        x = x @ params[f"fc{i}"]["w"] + params[f"fc{i}"]["b"]
        x = activation(x) if i < len(params) else x
    return x


def random_variables(module, *inputs, seed=0):
    """Variables with no zeros, so that biases, shifts and statistics all matter."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    leaves = {}
    for i, (name, leaf) in enumerate(paths.flatten(shapes).items()):
        values = normal(seed + i, *leaf.shape) / np.float32(np.prod(leaf.shape[:-1]) ** 0.5)
        leaves[name] = np.abs(values) + 0.5 if name.endswith("var") else values
    return paths.replace(shapes, leaves)


def zero_groups(tree, groups, seed=0):
    """Zeroes the producers of a random half of each family, and returns how many groups went."""
    rng = np.random.default_rng(seed)
    parts = [
        rng.permutation(family.size // depth) >= family.size // depth // 2
        for family, depth in zip(groups.families, grouping_of(groups).depths, strict=True)
        for _ in range(depth)
    ]
    alive, leaves = np.concatenate([*parts, [True]]), paths.flatten(tree)
    for name, axes in grouping_of(groups).zeroed.items():
        for numbers in axes.values():
            leaves[name] = leaves[name] * alive[numbers]
    return paths.replace(tree, leaves), int((~alive).sum())


def zeroed_and_shrunk(module, x, seed=0, **options):
    """Returns a Linen module's variables with random groups zeroed, and the shrunk pair."""
    variables = random_variables(module, x, seed=seed)
    groups = jaxcomp.linen.find_groups(module, variables, x, **options)
    params, gone = zero_groups(variables["params"], groups, seed)
    variables = {**variables, "params": params}
    small, small_variables = jaxcomp.linen.shrink(module, variables, groups)
    assert gone > 0
    # What is left are the live groups, less those that are now alone in their family.
    pairs = zip(groups.families, grouping_of(groups).depths, strict=True)
    left = [(-(family.size // depth // -2), depth) for family, depth in pairs]
    again = jaxcomp.linen.find_groups(small, small_variables, x, **options)
    assert len(again) == sum(width * depth for width, depth in left if width > 1)
    return variables, small, small_variables


def regression_step(apply, tx, x, y):
    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((apply(p, x) - y) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def history(step, params, state, steps):
    """Returns (params, state, loss) after each step."""
    results = []
    for _ in range(steps):
        results.append(step(params, state))
        params, state, _ = results[-1]
    return results


def optimize(tx, params, gradients, state=None):
    """Returns the parameters and the state after a step on each of the gradients."""

    @jax.jit
    def step(params, state, gradient):
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params) if state is None else state
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params, state


def assert_close(actual, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(), equal_nan=False)


def mean_square(array):
    return pytest.approx(float(np.mean(array**2)), 1e-3)


class LinenNet(nn.Module):
    """Conv, BatchNorm, a residual add, pooling, flatten, dense and dropout."""

    width: int = 6

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(self.width, (3, 3))(x)))
        x = nn.max_pool(x + nn.Conv(self.width, (1, 1))(x), (2, 2), (2, 2))
        x = nn.gelu(nn.Dense(10)(x.reshape(len(x), -1)))
        return nn.Dense(3)(nn.Dropout(0.25, deterministic=not train)(x))
