"""Joined weights, pixel shuffle, scanned inputs, tables, caches, and work that stays float."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.graph import paths
from tests.toys import (
    assert_close,
    history,
    normal,
    random_variables,
    regression_step,
    zero_groups,
    zeroed_and_shrunk,
)

TOKENS = np.random.default_rng(0).integers(40, size=(2, 5), dtype=np.int32)


def test_the_kernels_of_a_fused_lstm_are_layers():
    net, x = nn.Sequential([nn.RNN(nn.OptimizedLSTMCell(8)), nn.Dense(3)]), normal(0, 16, 4, 8)
    variables, *small = zeroed_and_shrunk(net, x)
    expected = net.apply(variables, x)
    wide = {"weights": jaxcomp.LearnedBits(12), "activations": jaxcomp.LearnedBits(12)}
    for model, own in (
        jaxcomp.linen.pack(*jaxcomp.linen.fake_quantize(*small, x, **wide)),
        jaxcomp.linen.quantize(net, variables, [(x,)], scheme="w8a16", group_size="channel"),
    ):
        assert len(paths.packed(own)) == 9
        assert_close(jax.jit(model.apply)(own, x), expected, 0.02)
    assert jaxcomp.linen.summary(net, variables, x).macs == 64 * (8 * 8 * 8 + 8 * 3)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("spec", ["ij,bj->bi", "bj,ij->bi"])
def test_weights_may_be_joined_along_either_axis(axis, spec):
    def apply(params, x):
        weight = jnp.concatenate([params["a"], params["b"]], axis)
        return jnp.einsum(spec, *(weight, x)[:: 1 if spec[0] == "i" else -1])

    params = {"a": normal(0, 3, 3), "b": normal(1, *[(2, 3), (3, 2)][axis])}
    x = normal(2, 4, 3 + 2 * axis)
    model, own = jaxcomp.fake_quantize(apply, params, x, activations=jaxcomp.LearnedBits())
    assert [set(own["quant"][name]) for name in "ab"] == [{"w", "x"}] * 2
    assert_close(model(own, x), apply(params, x), 1e-3)


class Shuffle(nn.Module):
    order: str
    back: bool

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4 if self.back else 16, (1, 1))(x)
        sizes, (n, h, w, _) = {"i": 2, "j": 2, "c": 4}, x.shape
        if self.back:
            x = jnp.einsum(f"nhiwjc->nhw{self.order}", x.reshape(n, h // 2, 2, w // 2, 2, 4))
            return nn.Conv(3, (1, 1))(x.reshape(n, h // 2, w // 2, 16))
        x = jnp.einsum(f"nhw{self.order}->nhiwjc", x.reshape(n, h, w, *map(sizes.get, self.order)))
        return nn.Conv(3, (1, 1))(x.reshape(n, 2 * h, 2 * w, 4))


@pytest.mark.parametrize("back", [False, True])
@pytest.mark.parametrize("order", ["cij", "ijc"])
def test_channels_that_move_into_space_and_back(order, back):
    net, x = Shuffle(order, back), normal(0, 1, 4, 6, 3)
    variables, small, own = zeroed_and_shrunk(net, x)
    assert own["params"]["Conv_0"]["bias"].shape == (2 if back else 8,)
    assert_close(small.apply(own, x), net.apply(variables, x))


def stack(params, x):
    return jax.lax.scan(lambda x, w: (3 * jnp.tanh(x @ w) * abs(x).max(), None), x, params["w"])[0]


@pytest.mark.parametrize("kind", [jaxcomp.LearnedBits(4), jaxcomp.LSQ(4, offset=True)])
def test_each_step_of_a_scan_rounds_its_input_as_a_layer_of_its_own_would(kind):
    def unrolled(params, x):
        for name in "012":
            x = stack({"w": params[name][None]}, x)
        return x

    w, x = normal(0, 3, 6, 6), normal(1, 8, 6)
    (scanned, params), (apart, each) = (
        jaxcomp.fake_quantize(*pair, x, weights=None, activations=kind)
        for pair in ((stack, {"w": w}), (unrolled, dict(zip("012", w, strict=True))))
    )
    assert np.abs(scanned(params, x) - stack({"w": w}, x)).max() > 0.1
    assert_close(scanned(params, x), apart(each, x))
    ours, theirs = (
        jax.jit(jax.grad(lambda p, f=f: f(p, x).sum()))(p)["quant"]
        for f, p in ((scanned, params), (apart, each))
    )
    for key in ours["w"]["x"].keys() - {"bits"}:
        assert_close(
            ours["w"]["x"][key].ravel(), np.array([theirs[n]["x"][key] for n in "012"]), 1e-3
        )


def lookup(params, tokens):
    return jax.nn.relu(jnp.asarray(params["table"])[tokens] @ params["up"]) @ params["head"]


def test_an_untied_table_is_quantized_and_counts_in_a_budget_of_bytes():
    params = {"table": normal(0, 40, 32), "up": normal(1, 32, 8), "head": normal(2, 8, 2)}
    rows = []
    apply, own = jaxcomp.quantize(
        lookup, params, [(np.arange(40)[None],)], scheme="w8a8", report=rows.append
    )
    assert own["table"].rows == (0,) and own["table"].input_rounding is None
    assert ("table", "rtn", None) in [(row.name, row.method, row.note) for row in rows]
    assert_close(apply(own, TOKENS), lookup(params, TOKENS), 0.03)

    apply, own = jaxcomp.fake_quantize(lookup, params, TOKENS, activations=jaxcomp.LearnedBits())
    groups = jaxcomp.find_groups(apply, own, TOKENS)
    tx = jaxcomp.geta(optax.adam(1e-3), groups, steps=10, bytes=0.17)
    step = regression_step(apply, tx, TOKENS, lookup(params, TOKENS))
    own, state, _ = history(step, own, tx.init(own), 10)[-1]
    small = jaxcomp.pack(*jaxcomp.shrink(apply, own, groups, opt_state=state))
    summary = jaxcomp.summary(*small, TOKENS)
    assert summary.bytes <= 0.17 * summary.original_bytes
    assert (summary.layers[0].kind, summary.layers[0].macs) == ("embedding", 0)


def test_experts_that_an_input_picks_out_of_a_stack_are_no_table():
    def apply(params, x, choice):
        return jnp.einsum("bi,bio->bo", x, params["experts"][choice]) @ params["head"]

    params, inputs = {"experts": normal(0, 4, 6, 8), "head": normal(1, 8, 2)}, normal(2, 3, 6)
    choice = np.int32([0, 3, 1])
    _, own = jaxcomp.pack(*jaxcomp.fake_quantize(apply, params, inputs, choice))
    assert [*paths.packed(own)] == ["model/head"]


def test_the_summary_counts_work_that_stays_float():
    fixed = normal(3, 5, 7)

    def apply(params, x):
        x = x @ params["plain"] @ (params["normed"] / jnp.linalg.norm(params["normed"], axis=0))
        x = jax.lax.while_loop(lambda x: x.sum() > 1e9, lambda x: x @ params["looped"], x)
        return x @ fixed

    params = {"plain": normal(0, 2, 3), "normed": normal(1, 3, 5), "looped": normal(2, 5, 5)}
    x = normal(4, 1, 2)
    summary = jaxcomp.summary(*jaxcomp.fake_quantize(apply, params, x, weights=jaxcomp.LSQ(4)), x)
    macs = {"plain": 6, "normed": 15, "looped": 25, "constant [5, 7]": 35}
    assert {row.name: row.macs for row in summary.layers} == macs
    assert summary.bops == 32 * (4 * 6 + 32 * 75)


class Decoder(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(40, 8)(tokens), None if self.decode else nn.make_causal_mask(tokens)
        return x + nn.MultiHeadDotProductAttention(4, decode=self.decode)(x, mask=mask)


def test_a_linen_cache_has_only_the_heads_that_are_left():
    variables, small, own = zeroed_and_shrunk(Decoder(), TOKENS)
    small, steps = small.clone(decode=True), []
    assert small.decode
    cache = small.apply(own, TOKENS, mutable=["cache"])[1]
    step = jax.jit(lambda cache, token: small.apply(own | cache, token, mutable=["cache"]))
    for token in TOKENS.T:
        output, cache = step(cache, token[:, None])
        steps.append(output)
    assert_close(jnp.concatenate(steps, 1), Decoder().apply(variables, TOKENS))
    assert paths.flatten(cache)["cache/MultiHeadDotProductAttention_0/cached_key"].shape == (
        2,
        5,
        2,
        2,
    )


def test_a_cache_that_find_groups_sees_is_cut_by_shrink():
    def apply(params, x, place):
        values = params["cache"].at[:, place].set(x @ params["value"])
        return values.sum(1) @ params["out"], {"cache": values}

    params = {"value": normal(0, 3, 6), "out": normal(1, 6, 2), "cache": jnp.zeros((2, 4, 6))}
    args, state = (normal(2, 2, 3), np.int32(1)), {name: name == "cache" for name in params}
    groups = jaxcomp.find_groups(apply, params, *args, state=state)
    params, _ = zero_groups(params, groups)
    small, own = jaxcomp.shrink(apply, params, groups)
    assert own["cache"].shape == (2, 4, 3)
    assert_close(small(own, *args)[0], apply(params, *args)[0])


def test_linen_entry_points():
    class Halves(nn.Module):
        def setup(self):
            self.first, self.second, self.third = nn.Dense(8), nn.Dense(4), nn.Dense(2)
            self.norm = nn.BatchNorm()

        def encode(self, x, train=False):
            return self.second(nn.relu(self.norm(self.first(x), not train)))

        def __call__(self, x):
            return self.third(self.encode(x))

    net, x = Halves(), normal(0, 8, 3)
    variables = random_variables(net, x)
    calls = jaxcomp.Call(x, method="encode", train=True), jaxcomp.Call(x)
    groups = jaxcomp.linen.find_groups(net, variables, *calls)
    assert [family.layers for family in groups.families] == [("first/kernel",)]
    variables["params"], _ = zero_groups(variables["params"], groups)
    small, own = jaxcomp.linen.shrink(net, variables, groups)
    assert_close(small.apply(own, x, method="encode"), net.apply(variables, x, method="encode"))
    with pytest.raises(TypeError, match="either inputs or Calls"):
        jaxcomp.linen.find_groups(net, variables, x, calls[0])
    with pytest.raises(AttributeError, match="method="):
        small.encode(x)
