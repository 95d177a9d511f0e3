import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from tests import needs
from tests.toys import assert_close, normal, optimize

ASCENDS = {"x": False, "y": True}


def play(tx, steps):
    """Returns each point in the game of x y, from (1, 1), and the last state."""

    def step(carry, _):
        z, state = carry
        updates, state = tx.update(jax.grad(lambda z: z["x"] * z["y"])(z), state, z)
        z = optax.apply_updates(z, updates)
        return (z, state), jnp.array([z["x"], z["y"]])

    start = {"x": jnp.float32(1), "y": jnp.float32(1)}
    (_, state), points = jax.lax.scan(step, (start, tx.init(start)), length=steps)
    return np.asarray(points), state


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (1, [(-0.1547, 2.1547), (-1.2304, 1.2901), (-1.0842, 0.4129)]),
        (2, [(-1, 3), (-3.0684, 0.2402), (-0.1665, -1.3685)]),
    ],
)
def test_the_first_points_of_a_worked_game_and_its_limit(rule, expected):
    points, state = play(jaxcomp.qoda(rule=rule, maximize=ASCENDS), 2000)
    np.testing.assert_allclose(points[:3], expected, atol=1e-4)
    assert abs(points[-1]).max() < 1e-4
    mean = np.mean([(1, 1), *points[:-1]], 0)
    np.testing.assert_allclose([*jaxcomp.averaged_params((state,)).values()], mean, atol=1e-6)


def test_the_exponent_sets_how_far_rule_2_looks():
    tx, g = jaxcomp.qoda(exponent=0.1, averaging=None), np.float32([3, 4])
    assert optimize(tx, g, [g, g])[1].gamma == pytest.approx(26**-0.4)


def test_a_falling_rate_does_not_lead_back_to_the_start():
    tx = jaxcomp.qoda(optax.linear_schedule(1.0, 0.0, 1000), maximize=lambda z: ASCENDS)
    assert abs(play(tx, 1000)[0][-1]).max() < 0.01


def test_qoda_adam_is_optaxs_optimistic_adam_after_the_first_step():
    w, *grads = (normal(i, 5) for i in range(6))
    ours, theirs = (
        jaxcomp.qoda_adam(0.1),
        optax.optimistic_adam_v2(0.1, b1=0.5, b2=0.9, nesterov=False),
    )
    a, b = (optimize(tx, w, grads)[0] - optimize(tx, w, grads[:1])[0] for tx in (ours, theirs))
    assert_close(a, b, 1e-5)


def test_optimism_converges_where_adam_circles():
    flip = optax.masked(optax.scale(-1), ASCENDS)
    plain = play(optax.chain(flip, optax.adam(0.05, 0.0, 0.999)), 3000)[0]
    optimistic = play(jaxcomp.qoda_adam(0.05, b1=0.0, b2=0.999, maximize=ASCENDS), 3000)[0]
    assert np.linalg.norm(optimistic[-1]) < 0.1 and np.linalg.norm(plain[-1]) > 1


@pytest.mark.parametrize("make", [jaxcomp.qoda, jaxcomp.qoda_adam])
def test_bfloat16_donation_and_injected_options(make):
    w = jnp.ones(3, jnp.bfloat16)
    tx = optax.inject_hyperparams(make, "rule" if make is jaxcomp.qoda else (), jnp.float32)(
        0.1, averaging=0.5
    )
    before = jax.eval_shape(tx.init, w)
    updates, state = jax.jit(tx.update, donate_argnums=(1, 2))(w + 1, tx.init(w), w)
    assert updates.dtype == jnp.bfloat16 and (updates < 0).all()
    assert [x.dtype for x in jax.tree.leaves(state)] == [x.dtype for x in jax.tree.leaves(before)]


@pytest.mark.nnx
def test_the_average_loads_into_an_nnx_model():
    nnx = needs.nnx()
    model = nnx.Dict(x=nnx.Param(jnp.ones(2)), y=nnx.Param(jnp.ones(2)))
    optimizer = nnx.Optimizer(model, jaxcomp.qoda(maximize=ASCENDS), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda m: m.x[0] * m.y[0])(model))
    nnx.update(model, nnx.as_pure(jaxcomp.averaged_params(optimizer)))
    assert (model.x[0], model.y[0]) == (0, 2)


def test_mistakes_are_named():
    for option in ({"rule": 3}, {"exponent": 0.5}, {"averaging": 0}):
        with pytest.raises(ValueError, match=next(iter(option))):
            jaxcomp.qoda(**option)
    injected = optax.inject_hyperparams(jaxcomp.qoda, "rule")
    jax.eval_shape(injected(rule=1).init, jnp.ones(1))
    for make in (jaxcomp.qoda, injected):
        with pytest.raises(ValueError, match="exponent has no effect without rule=2"):
            make(rule=1, exponent=0.1).init(jnp.ones(1))
    with pytest.raises(ValueError, match="found 0"):
        jaxcomp.averaged_params(jaxcomp.qoda(averaging=None).init(jnp.ones(1)))
    with pytest.raises(ValueError, match="maximize has no entry for x"):
        play(jaxcomp.qoda(maximize={"z": True}), 1)
    for names in ("y", {"y"}, {"x": -1, "y": 1}):
        with pytest.raises(ValueError, match="maximize takes True and False"):
            play(jaxcomp.qoda(maximize=names), 1)
