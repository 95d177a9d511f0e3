"""The schemes beyond plain integers and FP8, and the rules that choose among them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.numerics import allocation, catalog
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.ptq import gptq
from tests.toys import assert_close, mean_square, normal

X = normal(0, 600, 32) @ normal(1, 32, 256) + normal(2, 600, 256)
W = normal(3, 256, 8)
# With its bits for each weight, as its specification has them.
BITS = {"nvfp4a16": 4.5, "mxfp4a16": 4.25, "q4_0": 4.5, "q5_1": 6, "q2_k": 2.625, "iq4_xs": 4.25}
MIXED = {"a": "nvfp4", "b": "q4_k", "c": "iq4_nl", "d": "mxfp4", "e": "fp8-block", "f": "w4a8"}


def dense(params, x):
    return x @ params["w"]


def side_by_side(params, x):
    return {name: x @ weight for name, weight in params.items()}


@pytest.mark.parametrize("name", BITS)
def test_the_search_gains_as_much_for_small_weights(name):
    format_, importance = SCHEMES[name], np.exp(normal(4, 256))
    weight = normal(5, 64, 256) * (np.arange(64) > 0)[:, None]

    @jax.jit
    def errors(weight):
        fits = (format_.fit(weight, jnp.bfloat16, each) for each in (None, importance))
        misses = (weight - gptq.nearest_values(format_, weight, scales) for scales in fits)
        return jnp.array([(x**2 * importance).sum() / (weight**2).sum() for x in misses])

    plain, searched = errors(weight).tolist()
    assert searched < plain
    assert float(errors(weight * 1e-3)[1]) == pytest.approx(searched, 0.05)
    assert format_.nbytes((64, 256), jnp.bfloat16) == pytest.approx(64 * 32 * BITS[name], abs=4)


@pytest.fixture(scope="module")
def mixed():
    params, rows = dict.fromkeys(MIXED, W), []
    pair = jaxcomp.quantize(side_by_side, params, [(X,)], rules=MIXED, report=rows.append)
    return *pair, {row.name: row for row in rows}


def test_gptq_rounds_against_the_stored_scales(mixed):
    _, params, rows = mixed
    for name, row in rows.items():
        assert row.scheme.partition(":")[0] == MIXED[name] and row.note is None
        assert row.error == mean_square(X @ (W - params[name].dequantize()))
        assert row.error < 0.5 * row.rtn_error
    assert params["a"].scale.dtype == jnp.float8_e4m3fn
    assert params["d"].scale.dtype == jnp.float8_e8m0fnu
    assert params["a"].nbytes == 8 * 256 * 4.5 / 8 + 2 * 4


def test_inputs_are_rounded_as_the_specifications_say(mixed):
    apply, params, _ = mixed

    def cast(x, dtype):
        limit = float(jnp.finfo(dtype).max)
        return np.clip(x, -limit, limit).astype(dtype).astype(np.float32)

    def rounded(size, dtype, step):
        groups = np.asarray(X).reshape(len(X), -1, size)
        steps = np.float32(step(abs(groups).max(2, keepdims=True)))
        return (cast(groups / steps, dtype) * steps).reshape(X.shape)

    unit, fp4, fp8 = float(params["a"].input_rounding.scale), jnp.float4_e2m1fn, jnp.float8_e4m3fn
    expected = {
        "a": rounded(16, fp4, lambda peak: cast(peak / 6 / unit, fp8) * unit),
        "b": X,
        "d": rounded(32, fp4, lambda peak: 2 ** np.floor(np.log2(peak / 3.5))),
        "e": rounded(128, fp8, lambda peak: peak / 448),
    }
    actual = jax.jit(apply)(params, X)
    for name, x in expected.items():
        wanted = x @ params[name].dequantize()
        assert np.mean(abs(actual[name] - wanted) > 1e-3 * np.std(wanted)) < 0.01, name


def test_fp4_is_smoothed_by_root_mean_squares():
    signs = np.sign(np.asarray(normal(7, 72, 32)))
    x, weight = (
        signs[8:] * np.float32([1, 4, 1, 64] * 8),
        signs[:8].T * np.float32([[1], [64]] * 16),
    )
    x[1:, 2::4], x[0, 2::4] = 0, 32  # Their peak is 32, and their root mean square 4.
    _, packed = jaxcomp.quantize(dense, {"w": weight}, [(x,)], scheme="mxfp4", method="rtn")
    factors = packed["w"].input_rounding.smoothing
    assert (factors[:4] / factors[0]).tolist() == [1, 0.25, 2, 1]


def test_a_checkpoint_keeps_every_format(mixed, tmp_path):
    apply, params, _ = mixed
    jaxcomp.save(tmp_path / "out", apply, params)
    _, loaded = jaxcomp.load(tmp_path / "out", side_by_side)
    assert jax.tree.structure(loaded) == jax.tree.structure(params)
    for given, read in zip(*map(jax.tree.leaves, (params, loaded)), strict=True):
        assert given.dtype == read.dtype and given.tobytes() == read.tobytes()


@pytest.mark.parametrize("scheme", ["nvfp4a16", "q4_k"])
def test_a_scanned_stack_on_a_mesh(scheme):
    def scanned(params, x):
        def step(x, w):
            return jax.sharding.reshard(jnp.tanh(x @ w), jax.P()), None

        return jax.lax.scan(step, x, params["w"])[0]

    with jax.set_mesh(jax.make_mesh((2,), ("model",))):
        params = jax.device_put({"w": normal(6, 2, 256, 256) / 16}, jax.P(None, None, "model"))
        x = jax.device_put(X[:8], jax.P())
        apply, packed = jaxcomp.quantize(scanned, params, [(x,)], scheme=scheme, method="rtn")
        values = packed["w"].dequantize()
        assert_close(jax.jit(apply)(packed, x), scanned({"w": values}, x))
    assert 0 < np.std(values - params["w"]) < 0.1 / 16


def test_a_width_that_does_not_fit_gets_the_nearest_format_unless_it_was_named():
    params, batches = {"w": W[:96]}, [(X[:, :96],)]
    with pytest.warns(
        UserWarning, match="q6_k's blocks of 256 do not divide 96 inputs, so it is q8_0"
    ):
        _, packed = jaxcomp.quantize(dense, params, batches, scheme="Q6_K", method="rtn")
    assert packed["w"].bits == 8 and packed["w"].scale.dtype == jnp.float16
    with pytest.raises(ValueError, match=r"w=q6_k names w, but .* 96 inputs\. q8_0 would fit"):
        jaxcomp.quantize(dense, params, batches, rules="w=q6_k")
    with pytest.raises(ValueError, match=r"no layer to quantize.\n.*blocks of 32 do not divide 40"):
        jaxcomp.quantize(dense, {"w": W[:40]}, [(X[:, :40],)], scheme="q4_0")


def test_scales_never_overflow_or_underflow_in_silence():
    options = {"scheme": "q4_0", "method": "rtn"}
    with pytest.raises(ValueError, match=r"w reaches .* overflows the scales of q4_0"):
        jaxcomp.quantize(dense, {"w": W * 1e6}, [(X,)], **options)
    with pytest.warns(UserWarning, match="underflows the scales of q4_0"):
        _, packed = jaxcomp.quantize(dense, {"w": W * 1e-8}, [(X,)], **options)
    assert (packed["w"].scale != 0).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("w8a16", "PATTERN=SCHEME"),
        ([("w",)], "PATTERN=SCHEME"),
        ("w=w9a16", "Unknown scheme 'w9a16'"),
        ("w=q4_0:64", "takes no group size"),
        ("w=w4a16:0", "positive number"),
        ("w=w4a16:48", "blocks of 48 do not divide 256 inputs. w4a16:128 would fit"),
        ("v=w8a16", "matches no layer"),
        (["*=w8a16", "w=w4a16"], "w=w4a16 would change nothing"),
    ],
)
def test_bad_rules(given, message):
    with pytest.raises(ValueError, match=message):
        jaxcomp.quantize(dense, {"w": W}, [(X,)], rules=given)


def test_a_label_reads_back_as_its_format():
    sized = (catalog.parse(f"w3a16:{size}") for size in (32, "channel"))
    for format_ in (*SCHEMES.values(), *sized):
        assert catalog.parse(catalog.label(format_).upper()) == format_
    assert len(set(SCHEMES.values())) == len(SCHEMES)


@pytest.mark.parametrize("seed", range(5))
def test_the_allocation_is_the_best_that_fits(seed):
    rng = np.random.default_rng(seed)
    sizes = np.arange(4) * rng.integers(1, 30, (5, 1))
    errors, room = rng.lognormal(size=(5, 1)) / 4 ** np.arange(4), rng.integers(sizes.max(1).sum())

    def total(costs, picks):
        return costs[range(5), picks].sum()

    every = [x for x in itertools.product(range(4), repeat=5) if total(sizes, x) <= room + 0.5]
    picks = allocation.least_error(sizes, errors, np.ones((5, 4)), room + 0.5)
    assert total(sizes, picks) <= room
    assert total(errors, picks) == pytest.approx(min(total(errors, x) for x in every))


@pytest.mark.parametrize(("slow_error", "expected"), [(0.6, [2, 0]), (0.1, [1, 1])])
def test_a_slow_choice_must_gain_more_than_it_costs(slow_error, expected):
    """Both rows can take the slow middle choice, or one of them the largest."""
    sizes, times = np.array([[0, 1, 2]] * 2), np.array([[1, 3, 1]] * 2)
    errors = np.array([[1.1, slow_error, 0.4], [1, slow_error, 0.4]])
    assert allocation.least_error(sizes, errors, times, 2.5) == expected
    assert allocation.least_error(sizes, errors, np.ones((2, 3)), 2.5) == [1, 1]
