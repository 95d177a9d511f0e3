"""Sharded Adafactor equals the one-device one, and moves nothing but small sums."""

import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests import needs
from tests.toys import assert_close, normal, optimize

P = jax.P
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
SHAPES = {"big": (512, 512), "stack": (4, 8, 12), "query": (16, 2, 4), "scale": (4, 8)}
SPECS = {
    "big": P("a", "b"),
    "stack": P("b", None, "a"),
    "query": P(None, "b"),
    "scale": P(None, "a"),
}
PARAMS, *GRADS = ({k: normal(i, *s) for k, s in SHAPES.items()} for i in range(4))


def mesh_of(kind, shape=(4, 2)):
    return jax.make_mesh(shape, ("a", "b"), (kind, kind))


def put(tree, mesh):
    return jax.device_put(tree, {k: jax.NamedSharding(mesh, spec) for k, spec in SPECS.items()})


def is_on(array, mesh, *spec):
    return array.sharding.is_equivalent_to(jax.NamedSharding(mesh, P(*spec)), array.ndim)


@KINDS
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_is_sharded_from_the_start_and_only_all_reduces(kind, dtype):
    tx, mesh = jaxcomp.adafactor(0.1, momentum=0.9, weight_decay=0.1), mesh_of(kind)
    plain, *plain_grads = (optax.tree.cast(each, dtype) for each in (PARAMS, *GRADS))
    params, *grads = (put(each, mesh) for each in (plain, *plain_grads))
    for state in (tx.init(params), jax.jit(tx.init)(params)):
        found = state.scaling.moments
        assert is_on(found["big"].by_row, mesh, "a") and is_on(found["big"].by_column, mesh, "b")
        assert is_on(found["stack"].by_column, mesh, "b", "a")
        assert is_on(state.velocity["query"], mesh, None, "b")

    @jax.jit(donate_argnums=(0, 1))
    @chex.assert_max_traces(1)
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    chex.clear_trace_counter()
    compiled = step.lower(params, state, grads[0]).compile()
    assert {*re.findall(r" (all-\w+|collective-\w+|reduce-scatter)\(", compiled.as_text())} == {
        "all-reduce"
    }
    for each in grads:
        params, state = compiled(params, state, each)  # It refuses arguments that have moved.
    expected, expected_state = optimize(tx, plain, plain_grads)
    if dtype == jnp.float32:
        assert_close((params, state), (expected, expected_state), 1e-5)
    else:
        assert all(np.mean(np.asarray(params[k]) == expected[k]) > 0.97 for k in params)


@pytest.mark.parametrize("check_vma", [False, True])
def test_inside_shard_map(check_vma):
    mesh = mesh_of(AxisType.Explicit)
    params, grads = put(PARAMS, mesh), put(GRADS[0], mesh)

    def update(tx):
        state = tx.init(params)
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)
        options = {"in_specs": (SPECS, specs, SPECS), "out_specs": (SPECS, specs)}
        mapped = jax.shard_map(tx.update, mesh=mesh, check_vma=check_vma, **options)
        return jax.jit(mapped)(grads, state, params)

    tx = jaxcomp.adafactor()
    expected = jax.jit(tx.update)(GRADS[0], tx.init(PARAMS), PARAMS)
    assert_close(update(jaxcomp.adafactor(specs=SPECS)), expected, 1e-5)
    with pytest.raises(ValueError, match=r"gradient of big differs.*specs="):
        update(tx)

    def all_inside(tx, specs):
        def step(w):
            return tx.update(w, tx.init(w), w)[0]

        options = {"in_specs": (specs,), "out_specs": specs, "check_vma": check_vma}
        jax.eval_shape(jax.shard_map(step, mesh=mesh, **options), params if specs else PARAMS)

    all_inside(jaxcomp.adafactor(specs=jax.P()), jax.P())
    with pytest.raises(ValueError, match="specs="):
        all_inside(tx, SPECS)


def test_it_restores_onto_another_mesh(tmp_path):
    tx, first, second = (
        jaxcomp.adafactor(),
        mesh_of(AxisType.Auto),
        mesh_of(AxisType.Explicit, (2, 2)),
    )
    ocp.save(tmp_path / "run", optimize(tx, put(PARAMS, first), GRADS[:2]))
    target = put(PARAMS, second)
    params, state = ocp.load(tmp_path / "run", (target, tx.init(target)))
    assert is_on(state.scaling.moments["big"].by_row, second, "a")
    resumed = optimize(tx, params, [put(GRADS[2], second)], state)
    assert_close(resumed, optimize(tx, PARAMS, GRADS), 1e-5)


@KINDS
def test_an_annotated_linen_model(kind):
    init = nn.with_partitioning(nn.initializers.normal(), ("a", None))
    model, tx, mesh = nn.Dense(6, kernel_init=init), jaxcomp.adafactor(momentum=0.9), mesh_of(kind)
    params = model.init(jax.random.key(0), normal(0, 1, 8))
    expected = optimize(tx, params, [params] * 2)
    shardings = nn.get_sharding(jax.eval_shape(lambda: (params, tx.init(params))), mesh)
    params, state = jax.jit(lambda p: (p, tx.init(p)), out_shardings=shardings)(params)
    kernel = state.scaling.moments["params"]["kernel"]
    assert (kernel.by_row.names, kernel.by_column.names) == (("a",), (None,))
    assert is_on(kernel.by_row.value, mesh, "a")
    assert_close(optimize(tx, params, [params] * 2, state), expected, 1e-5)


@KINDS
@pytest.mark.nnx
def test_an_annotated_nnx_model(kind):
    nnx = needs.nnx()

    def train(**metadata):
        def create():
            model = nnx.Dict(
                w=nnx.Param(jnp.asarray(normal(0, 8, 2, 6)), **metadata), b=nnx.Param(jnp.ones(6))
            )
            rule = None if metadata else {"w": jaxcomp.FactorAxes(batch=1)}
            return model, nnx.Optimizer(model, jaxcomp.adafactor(axes=rule), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, jax.tree.map(jnp.sin, nnx.state(model)))

        nnx.eval_shape(create)
        model, optimizer = nnx.jit(create)()
        first = optimizer.opt_state.scaling.moments["w"].by_row[...]
        step(model, optimizer)
        step(model, optimizer)
        return first, nnx.state((model, optimizer))

    with jax.set_mesh(mesh := jax.make_mesh((4, 2), ("a", "layers"), (kind, kind))):
        first, actual = train(out_sharding=("a", "layers", None))
    assert is_on(first, mesh, "a", "layers")
    assert_close(actual, train()[1], 1e-5)
