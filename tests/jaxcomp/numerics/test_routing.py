"""The routed product, against one in which every token meets every expert."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcomp.numerics.routing import routed_matmul
from tests.toys import assert_close


def dense(x, weight, chosen, gates):
    every = jnp.einsum("...ki,eoi->...keo", x, weight)
    return (every * jax.nn.one_hot(chosen, len(weight))[..., None]).sum(-2)


@pytest.mark.parametrize(("tokens", "experts", "slots"), [(1, 9, 1), (150, 5, 3)])
def test_values_and_gradients(tokens, experts, slots):
    """Loads go from even to all on one expert. Some slots name an expert that does not exist."""

    def with_gradients(product):
        def both(x, weight, chosen, dy):
            y, back = jax.vjp(lambda *a: product(*a, chosen, jnp.ones(chosen.shape)), x, weight)
            return y, back(dy)

        return jax.jit(both)

    ours, theirs = map(with_gradients, (routed_matmul, dense))
    for seed, evenness in enumerate([100, 1, 0.1, 0.01]):
        rng = np.random.default_rng(seed)
        shares = rng.dirichlet([evenness] * (experts + 2))
        chosen = rng.choice(experts + 2, (2, tokens, 3), p=shares) - 1
        shapes = (2, tokens, slots, 6), (experts, 4, 6), (2, tokens, 3, 4)
        x, weight, dy = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
        assert_close(ours(x, weight, chosen, dy), theirs(x, weight, chosen, dy))
