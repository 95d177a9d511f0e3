import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.fake_quant import fake_quant

EVERY = ["reference", "gpu_interpret", "tpu_interpret"]
X, COTANGENT = np.random.default_rng(0).normal(size=(2, 8, 12)).astype(np.float32)
PER_TENSOR = (np.float32(0.1), np.float32(1.0), np.float32(0.8))
PER_CHANNEL = (np.linspace(0.1, 0.2, 12, dtype=np.float32), *PER_TENSOR[1:])


def using(implementation):
    return functools.partial(fake_quant, implementation=implementation)


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type, axis_type))


def both_passes(function, x, cotangent, *scalars):
    out, pullback = jax.vjp(function, x, *scalars)
    return out, *pullback(cotangent)


on_one_device = jax.jit(functools.partial(both_passes, fake_quant))


def check(function, mesh, spec, scalars=PER_TENSOR, d_spec=None):
    """Checks both passes against one device, and that no array moves between devices."""
    split = NamedSharding(mesh, spec)
    d = jax.device_put(scalars[0], NamedSharding(mesh, d_spec or P()))
    arguments = (*jax.device_put((X, COTANGENT), split), d, *scalars[1:])
    compiled = jax.jit(functools.partial(both_passes, function)).lower(*arguments).compile()
    results = compiled(*arguments)
    for result, expected in zip(results, on_one_device(X, COTANGENT, *scalars), strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5)
    assert all(result.sharding.is_equivalent_to(split, 2) for result in results[:2])
    text = compiled.as_text()
    assert not [name for name in ("all-gather", "all-to-all", "collective-permute") if name in text]


@pytest.mark.parametrize("implementation", EVERY)
def test_explicit_axes_with_a_replicated_axis_and_no_mesh_in_force(implementation):
    check(using(implementation), make_mesh(), P("a"))


@pytest.mark.parametrize("implementation", EVERY)
def test_explicit_axes_that_split_the_channels(implementation):
    with jax.set_mesh(mesh := make_mesh()):
        check(using(implementation), mesh, P("a", "b"), PER_CHANNEL, d_spec=P("b"))


@pytest.mark.parametrize("implementation", ["reference", "gpu_interpret"])
def test_whole_scalars_follow_split_channels_outside_jit(implementation):
    x = jax.device_put(X, NamedSharding(make_mesh(), P(None, ("a", "b"))))
    out = fake_quant(x, *PER_CHANNEL, implementation=implementation)
    assert out.sharding.is_equivalent_to(x.sharding, 2)
    np.testing.assert_allclose(out, on_one_device(X, COTANGENT, *PER_CHANNEL)[0], atol=1e-6)


@pytest.mark.parametrize("implementation", EVERY)
@pytest.mark.parametrize(
    ("axes", "check_vma"), [({"a", "b"}, True), ({"a", "b"}, False), ({"a"}, True)]
)
def test_inside_shard_map(implementation, axes, check_vma):
    spec = P("a", "b") if "b" in axes else P("a")
    with jax.set_mesh(mesh := make_mesh()):
        mapped = jax.shard_map(
            using(implementation),
            in_specs=(spec, P(), P(), P()),
            out_specs=spec,
            axis_names=axes,
            check_vma=check_vma,
        )
        check(mapped, mesh, spec)


def test_automatic_axes_take_the_reference():
    mesh = make_mesh(AxisType.Auto)
    check(fake_quant, mesh, P("a", "b"))
    with pytest.raises(ValueError, match=r"automatic mesh axes \['a', 'b'\]"):
        check(using("gpu_interpret"), mesh, P("a", "b"))


def test_vmap_over_a_sharded_axis_takes_the_reference():
    def by_row(implementation):
        return jax.vmap(jax.jit(using(implementation)), in_axes=(0, None, None, None))

    with jax.set_mesh(mesh := make_mesh()):
        check(by_row(None), mesh, P("a"))
        with pytest.raises(ValueError, match="vmap hides a sharded axis"):
            check(by_row("gpu_interpret"), mesh, P("a"))
