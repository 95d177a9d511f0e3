import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grids import FP4, FP8, INT4, INT8, IQ4, Grid
from pallas_kernels.packed_matmul import expert_matmul, packed_matmul, places, reference
from tests.needs import GPU_BACKEND

IMPLEMENTATIONS = ["reference", "gpu_interpret", "tpu_interpret"]


def operands(shape, outputs, scale_shape, grid, asymmetric, dtype="float32"):
    """Returns the operands, packed by NumPy, and the weight that they stand for."""
    rng = np.random.default_rng(0)
    stored = rng.integers(0, 2**grid.bits, (outputs, shape[-1]), dtype=np.uint8)
    words = (stored if grid.bits == 8 else stored[:, ::2] | stored[:, 1::2] << 4).view(np.uint32)
    scale = np.float32(rng.uniform(0.5, 2, scale_shape) / grid.high)
    zero = rng.integers(-8, 8, scale_shape, dtype=np.int8) * asymmetric
    group = shape[-1] // scale_shape[1]
    weight = np.float32(stored + grid.low - zero.repeat(group, 1)) * scale.repeat(group, 1)
    x = rng.normal(size=shape).astype(jnp.dtype(dtype))
    return (x, words, scale, zero if asymmetric else None), np.float64(weight.astype(x.dtype))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "case",
    [
        ((1, 576), 70, (70, 9), INT4, False),
        ((2, 3, 1152), 33, (33, 12), INT4, True, "bfloat16"),
        ((270, 576), 260, (260, 1), INT8, False),
        ((70, 640), 8000, (8000, 5), INT4, False),
        ((5, 640), 7, (7, 20), INT8, True, "bfloat16"),
        ((8,), 1, (1, 1), INT4, False),
        ((3, 24), 9, (1, 1), INT8, False),
    ],
)
def test_the_product_is_that_with_the_expanded_weight(implementation, case):
    given, weight = operands(*case)
    result = packed_matmul(*given, grid=case[3], implementation=implementation)
    np.testing.assert_allclose(result, np.float64(given[0]) @ weight.T, atol=2e-4)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_gradients_under_vmap(implementation):
    (x, *packed), weight = operands((3, 2, 64), 5, (5, 2), INT4, True)

    def total(x):
        return packed_matmul(x, *packed, grid=INT4, implementation=implementation).sum()

    values, gradients = jax.vmap(jax.value_and_grad(total))(x)
    np.testing.assert_allclose(values, (x @ weight.T).sum((1, 2)), atol=1e-4)
    np.testing.assert_allclose(gradients, np.broadcast_to(weight.sum(0), x.shape), atol=1e-5)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sharded_tokens_and_outputs_stay_where_they_are(implementation):
    given, weight = operands((4, 3, 64), 8, (8, 2), INT4, True)
    matmul = jax.jit(functools.partial(packed_matmul, grid=INT4, implementation=implementation))
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"))):
        placed = jax.device_put(given, (jax.P("x"), *[jax.P("y")] * 3))
        assert "all-gather" not in matmul.lower(*placed).compile().as_text()
        assert jax.eval_shape(matmul, *placed).sharding.spec == jax.P("x", None, "y")
        # Mosaic's interpreter fails if one device ends a kernel while another still has a barrier.
        if (implementation, GPU_BACKEND) != ("gpu_interpret", "mosaic_gpu"):
            np.testing.assert_allclose(matmul(*placed), given[0] @ weight.T, atol=1e-4)


@pytest.mark.parametrize("grid", [Grid(2), INT4, INT8, FP4, FP8, IQ4], ids=lambda grid: grid.name)
def test_every_code_at_every_place(grid):
    levels = np.array(grid.levels or np.arange(grid.low, grid.high + 1))
    if grid.floating:
        dtype = jnp.float8_e4m3fn if grid == FP8 else jnp.float4_e2m1fn
        levels = np.arange(2**grid.bits, dtype=np.uint8).view(dtype).astype(float)
    words = np.random.default_rng(0).integers(2**32, size=4096, dtype=np.uint32)
    for place, decode in itertools.product(
        range(32 // grid.bits), (places.codes, places.codes_by_mask)
    ):
        expected = levels[(words >> place * grid.bits) % 2**grid.bits]
        known = ~np.isnan(expected)
        np.testing.assert_array_equal(decode(words, place, grid)[known], expected[known])


@pytest.mark.parametrize(
    "case",
    [
        ((1, 576), 130, (130, 9), INT4, False),
        ((2, 3, 256), 260, (260, 8), INT4, True, "bfloat16"),
        ((256,), 260, (1, 1), INT8, True),
        ((33, 576), 130, (130, 9), INT4, True),
    ],
)
def test_a_cpu_multiplies_by_place_with_the_same_result_and_gradient(case):
    (x, *packed), weight = operands(*case)
    matmul = jax.jit(lambda x: packed_matmul(x, *packed, grid=case[3]))
    assert "custom_jvp" in str(matmul.trace(x).jaxpr)
    np.testing.assert_allclose(matmul(x), np.float64(x) @ weight.T, atol=2e-4)
    gradient = jax.grad(lambda x: matmul(x).sum())(x)
    np.testing.assert_allclose(
        np.float64(gradient), np.broadcast_to(weight.sum(0), x.shape), 0.01, 1e-4
    )


def test_on_a_cpu_a_mapped_axis_counts_as_tokens():
    (x, *packed), weight = operands((300, 256), 260, (260, 2), INT4, True)
    matmul = functools.partial(packed_matmul, grid=INT4)
    by_token = jax.jit(jax.vmap(matmul, (0, None, None, None))).lower(x, *packed).compile()
    assert by_token.memory_analysis().temp_size_in_bytes < 3 * 4 * weight.size
    np.testing.assert_allclose(by_token(x, *packed), x @ weight.T, atol=2e-4)
    stacked = jax.vmap(matmul)(x[:2], *(np.stack([each, each]) for each in packed))
    np.testing.assert_allclose(stacked, x[:2] @ weight.T, atol=2e-4)


@pytest.mark.skipif(GPU_BACKEND == "triton", reason="only Mosaic GPU has this kernel")
@pytest.mark.parametrize("chosen", [[3], [2, -1, 0, 4, 2, 2, 9], [1] * 37 + [0, 3]])
def test_each_token_meets_its_own_expert(chosen):
    (x, *packed), weight = operands((len(chosen), 192), 4 * 70, (4 * 70, 3), INT4, True)
    stack, chosen = [each.reshape(4, 70, -1) for each in packed], np.int32(chosen)
    own = np.concat([weight.reshape(4, 70, -1), np.zeros((6, 70, 192))])[chosen]

    def matmul(x):
        return expert_matmul(x, *stack, chosen, grid=INT4, implementation="gpu_interpret")

    result, pullback = jax.vjp(matmul, x)
    np.testing.assert_allclose(result, np.einsum("tn,tmn->tm", x, own), atol=2e-4)
    np.testing.assert_allclose(pullback(jnp.ones_like(result))[0], own.sum(1), atol=2e-4)
    assert expert_matmul(x, *stack, chosen, grid=INT4, implementation="tpu") is None


def test_the_stored_form_is_that_of_compressed_tensors():
    assert reference.to_words(jnp.arange(-8, 0), INT4).tolist() == [0x76543210]
    words = reference.to_words(jnp.array([1.0, -448, 0, 2**-9]), FP8)
    assert words.tolist() == [0x0100FE38]
    assert reference.to_codes(words, FP8, 4).tolist() == [1, -448, 0, 2**-9]


def test_bad_operands_are_refused():
    (x, words, scale, _), _ = operands((1, 32), 2, (2, 8), INT4, False)
    with pytest.raises(ValueError, match="8-bit matrix with 32 inputs"):
        packed_matmul(x, words, scale, grid=INT8)
    with pytest.raises(ValueError, match="whole words"):
        packed_matmul(x, words, scale, grid=INT4, implementation="tpu")
