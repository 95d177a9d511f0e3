"""Quantizers that share an operation give what each would alone."""

import jax
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.numerics import learned_bits
from jaxcomp.numerics.learned_reach import Spread
from jaxcomp.numerics.stacking import Rows
from jaxcomp.qat import scalars
from pallas_kernels.fake_quant import fake_quant, reference
from tests.toys import assert_close, history, mlp, mlp_params, normal, regression_step

X, SIZES = normal(0, 8, 5), (5, 33, 16, 16, 7, 3)
KIND = jaxcomp.LearnedBits(5, nonlinear=True)


def test_joined_weights_have_the_values_and_gradients_of_separate_ones():
    weights = [normal(seed, *shape) for seed, shape in enumerate([(7,), (16, 16), (3, 99), (2, 2)])]
    own = [learned_bits.initial_scalars(KIND, 0.7 * abs(x).max()) for x in weights]
    own = [each | {"power": np.float32(0.8 + i / 10)} for i, each in enumerate(own)]
    assert Rows.suit(weights)

    @jax.jit
    def joined(weights, own):
        rounded, back = jax.vjp(lambda *x: learned_bits.quantize_weights(*x, None), weights, own)
        return rounded, *back(weights)

    @jax.jit
    def alone(weight, own):
        (d, q_m, t), back = jax.vjp(learned_bits.grid, own)
        for_x, *terms = reference.gradient_terms(weight, weight, 1 / d, q_m, t)
        rounded = reference.codes(weight, 1 / d, q_m, t) * d
        return rounded, for_x, *back(tuple(term.sum() for term in terms))

    expected = tuple(map(list, zip(*map(alone, weights, own), strict=True)))
    assert_close(joined(weights, own), expected, 1e-5)
    spread = jax.jit(Spread.of_each)(weights, np.ones(len(weights), np.float32))
    np.testing.assert_allclose(spread.mean, [abs(x).mean() for x in weights], 1e-6)
    np.testing.assert_array_equal(spread.peak, [abs(x).max() for x in weights])


def test_the_default_optimizer_moves_stacks_as_it_moves_each_layer():
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(*SIZES), X, weights=KIND, activations=KIND
    )
    groups, ends = jaxcomp.find_groups(apply, params, X), []
    for optimizer in (None, optax.chain(scalars.default_optimizer(20))):
        tx = jaxcomp.geta(optax.sgd(0.01), groups, steps=20, quantizer_optimizer=optimizer)
        ends.append(
            history(regression_step(apply, tx, X, X[:, :3]), params, tx.init(params), 6)[-1]
        )
    assert_close(ends[0][0], ends[1][0], 1e-5)
    assert_close(*(jax.tree.leaves(end[1].quantizer_state) for end in ends), 1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_halved_sums_take_64_bit_mode_and_skip_what_has_no_cotangent(size):
    def gradients(x, cotangent):
        return jax.vjp(lambda *scalars: fake_quant(x, *scalars), 0.1, 1.0, 0.9)[1](cotangent)

    x, cotangent = np.float32([[0.5, np.nan, 2], [1, 0, 0]])[:, :size]
    with jax.enable_x64():
        assert_close(jax.jit(gradients)(x, cotangent), gradients(x[:1], cotangent[:1]), 1e-5)
