"""Quantizing on a mesh gives what one device gives."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcomp
from jaxcomp.graph.inputs import Inputs
from jaxcomp.ptq import gptq, statistics
from jaxcomp.ptq.options import RecipeOptions
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.stages import Tracer
from tests.toys import normal

# The devices cannot share the ten outputs, or the 7 x 6 tokens, evenly.
PARAMS = {"up": normal(0, 32, 96) / 6, "down": normal(1, 96, 10) / 10}
SPECS = {"up": P("data", "model"), "down": P("model", None)}
BATCHES = [normal(seed, 6, 7, 32) for seed in range(2, 8)]


def mlp(params, x):
    explicit = jax.typeof(x).sharding.mesh.explicit_axes
    hidden = jnp.dot(x, params["up"], out_sharding=P("data", None, "model") if explicit else None)
    return jnp.dot(
        jax.nn.gelu(hidden), params["down"], out_sharding=P("data") if explicit else None
    )


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2)


@functools.cache
def on_one_device(scheme):
    rows = []
    options = {"scheme": scheme, "report": rows.append}
    return jaxcomp.quantize(mlp, PARAMS, [(x,) for x in BATCHES], **options), rows


@pytest.mark.parametrize(
    ("kind", "scheme", "is_set"),
    [
        (AxisType.Auto, "w4a16-asym", False),
        (AxisType.Auto, "fp8", True),
        (AxisType.Explicit, "w4a16-asym", True),
        (AxisType.Explicit, "w8a8", True),
    ],
)
def test_the_callers_mesh(kind, scheme, is_set):
    (apply, expected), expected_rows = on_one_device(scheme)
    output, mesh, rows = apply(expected, BATCHES[0]), mesh_of(kind), []
    params = {
        name: jax.device_put(w, NamedSharding(mesh, SPECS[name])) for name, w in PARAMS.items()
    }
    batches = [(jax.device_put(x, NamedSharding(mesh, P("data"))),) for x in BATCHES]
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        apply, packed = jaxcomp.quantize(mlp, params, batches, scheme=scheme, report=rows.append)
        sharded_output = jax.jit(apply)(packed, *batches[0])
    assert not packed["up"].words.sharding.is_fully_replicated
    np.testing.assert_allclose(sharded_output, output, atol=0.03)
    for name, weight in jax.device_get(packed).items():
        assert np.mean(weight.codes() == expected[name].codes()) > 0.98
    assert [row.error for row in rows] == pytest.approx([row.error for row in expected_rows], 0.02)


def test_only_the_finished_sums_cross_between_devices():
    def collectives(function, *arguments):
        text = function.lower(*arguments).compile().as_text()
        return re.findall(r"= (.*?) (all-\w+(?:-all)?|reduce-scatter|collective-permute)\(", text)

    x, recipe = normal(0, 64, 32), Recipe.of(RecipeOptions(fast=True, group_size=32))
    up = Tracer(mlp).trace(PARAMS, Inputs((x,), {})).weights.by_leaf()["up"]
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        split = functools.partial(jax.device_put, device=P(("data", "model")))
        arguments = statistics.Tokens(up, up), statistics.no_moments(1, 32), [split(x)]
        assert not collectives(statistics.add_moments, *arguments)
        sums = statistics.add_moments(*arguments)
        crossing = collectives(statistics.combined, sums, None)
        assert sum("32,32]" in shape for shape, _ in crossing) == 1
        moments = statistics.combined(sums, None).moments
        np.testing.assert_allclose(moments.strips[0][0], x.T @ x, atol=1e-4)
        hessian, _ = gptq.factor(recipe, moments, None, 0.01)
        arguments = recipe, recipe.format, [split(PARAMS["up"].T)], None, hessian, None
        # Only the errors for the report, which are scalars.
        assert all("[]" in shape for shape, _ in collectives(gptq.solve, *arguments))
        assert gptq.solve(*arguments)[0][0].words.addressable_shards[0].data.shape == (12, 4)


def test_one_explicit_axis_may_split_both_the_batch_and_a_packed_weight():
    def dense(params, x):
        return jnp.dot(x, params["up"], out_sharding=P("data"))

    mesh, x = mesh_of(AxisType.Explicit), BATCHES[0]
    with jax.set_mesh(mesh):
        params, rows = jax.device_put(({"up": PARAMS["up"]}, x), (P(None, "data"), P("data")))
        apply, packed = jaxcomp.quantize(dense, params, [(rows,)], scheme="w8a16", method="rtn")
        output = jax.jit(apply)(packed, rows)
    np.testing.assert_allclose(output, np.asarray(x) @ np.asarray(PARAMS["up"]), atol=0.03)
