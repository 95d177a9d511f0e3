import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.graph.pruning.groups import grouping_of
from tests import pieces
from tests.pieces import IMAGE, SEQUENCE, ImageNet, SequenceNet
from tests.toys import assert_close, normal, random_variables, zero_groups, zeroed_and_shrunk

IMAGES, TOKENS = normal(0, 5, 4, 4, 2), np.random.default_rng(0).integers(11, size=(5, 6))


def groups_of(module, x, **options):
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    return jaxcomp.linen.find_groups(module, shapes, x, **options)


def sizes(groups):
    return [family.size for family in groups.families]


@pytest.mark.parametrize("name", IMAGE)
def test_the_families_of_each_image_piece(name):
    assert sizes(groups_of(ImageNet((name,)), IMAGES, through_norms=True)) == IMAGE[name][1]


@pytest.mark.parametrize("name", SEQUENCE)
def test_the_families_of_each_block(name):
    groups = groups_of(SequenceNet((name,)), TOKENS)
    assert sizes(groups) == SEQUENCE[name][1]
    assert "through_norms" in groups.left_whole["Embed_0/embedding"]
    wider = groups_of(SequenceNet((name,)), TOKENS, through_norms=True)
    assert sizes(wider) == [12, *sizes(groups)]


def draw(names, seed, count):
    """Deals out a shuffled deck, so that a few seeds in a row use every piece."""
    rounds = -(-len(names) // count)
    deck = np.random.default_rng(seed // rounds).permutation(list(names))
    return tuple(map(str, np.resize(deck, (rounds, count))[seed % rounds]))


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_shrink_to_what_was_zeroed(seed):
    if seed % 2:
        module, x = SequenceNet(draw(SEQUENCE, seed // 2, 4), tied=seed % 4 == 1), TOKENS
    else:
        module, x = ImageNet(draw(IMAGE, seed // 2, 4)), IMAGES
    variables, small, cut = zeroed_and_shrunk(module, x[:2], seed, through_norms=seed % 3 > 0)
    assert_close(jax.jit(small.apply)(cut, x), jax.jit(module.apply)(variables, x))


def test_a_scan_keeps_other_channels_in_each_step_and_trains_on():
    module = SequenceNet(("scan",))
    variables, small, cut = zeroed_and_shrunk(module, TOKENS)
    full, narrow = (v["params"]["ScanStep_0"]["Dense_4"]["bias"] for v in (variables, cut))
    assert len({tuple(row) for row in np.asarray(full) == 0}) == 3
    np.testing.assert_array_equal(narrow, full[full != 0].reshape(3, 10))

    def slope(module, variables):
        gradient = jax.jit(jax.grad(lambda v: jnp.sin(module.apply(v, TOKENS)).sum()))(variables)
        return gradient["params"]["Embed_0"]

    assert_close(slope(small, cut), slope(module, variables))


@pytest.mark.parametrize(
    ("between", "size"),
    [(lambda h: h, 18), (lambda h: h * np.arange(6), 6), (lambda h: h * jnp.arange(6), 6)],
)
def test_steps_share_their_groups_if_a_constant_tells_channels_apart(between, size):
    def apply(params, x):
        return jax.lax.scan(lambda x, w: (x + between(x @ w[0]) @ w[1], None), x, params)[0]

    params, x = [normal(0, 3, 4, 6), normal(1, 3, 6, 4)], normal(2, 2, 4)
    groups = jaxcomp.find_groups(apply, params, x)
    assert sizes(groups) == [size]
    params, _ = zero_groups(params, groups)
    small, cut = jaxcomp.shrink(apply, params, groups)
    assert cut[0].shape == (3, 4, 3)
    assert_close(small(cut, x), apply(params, x))


def test_steps_that_were_zeroed_unequally_end_as_wide_as_the_widest():
    def apply(params, x):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None), x, params)[0]

    params, x = [normal(0, 2, 4, 6), normal(1, 2, 6, 4)], normal(2, 2, 4)
    params[0][0, :, :4] = params[0][1, :, 4:] = 0
    small, cut = jaxcomp.shrink(apply, params, jaxcomp.find_groups(apply, params, x))
    assert cut[0].shape == (2, 4, 4)
    assert_close(small(cut, x), apply(params, x))


def test_a_carry_that_does_not_stay_zero_is_left_whole():
    def apply(params, x):
        step = lambda h, _: (jnp.tanh(h @ params["loop"]) + 1, None)  # noqa: E731
        return jax.lax.scan(step, x @ params["first"], length=2)[0] @ params["last"]

    params = {name: normal(0, 4, 4) for name in ("first", "loop", "last")}
    assert (
        "does not stay zero"
        in jaxcomp.find_groups(apply, params, normal(1, 2, 4)).left_whole["first"]
    )


def test_a_tied_autoencoder_is_pruned_from_both_sides():
    def apply(w, x):
        return jax.nn.relu(x @ w) @ w.T

    w, x = normal(0, 4, 6), normal(1, 2, 4)
    groups = jaxcomp.find_groups(apply, w, x)
    w, _ = zero_groups(w, groups)
    small, cut = jaxcomp.shrink(apply, w, groups)
    assert cut.shape == (4, 3)
    assert_close(small(cut, x), apply(w, x))


def test_a_two_pass_layernorm_is_left_whole_even_through_norms():
    module = nn.Sequential([nn.Dense(6), nn.LayerNorm(use_fast_variance=False), nn.Dense(2)])
    groups = groups_of(module, IMAGES, through_norms=True)
    assert "as in a variance" in groups.left_whole["layers_0/kernel"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_scanned_model_goes_from_geta_to_a_file(per_channel, tmp_path):
    module = SequenceNet(("scan",), tied=False)
    quantizer = jaxcomp.LearnedBits(per_channel=per_channel)
    model, variables = jaxcomp.linen.fake_quantize(
        module,
        random_variables(module, TOKENS),
        TOKENS,
        weights=quantizer,
        activations=jaxcomp.LearnedBits(),
    )
    params, name = variables["params"], "ScanStep_0/Dense_4/kernel"
    assert paths.flatten(params)[f"quant/{name}/w/range"].shape == (3, 1, 20 if per_channel else 1)
    groups = jaxcomp.linen.find_groups(model, variables, TOKENS)
    tx = jaxcomp.geta(optax.adam(1e-3), groups, steps=4, macs=0.6)

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: jnp.sin(model.apply({"params": p}, TOKENS)).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(4):
        params, state = step(params, state)
    jaxcomp.linen.save(
        tmp_path / "m",
        *jaxcomp.linen.pack(*jaxcomp.linen.shrink(model, {"params": params}, groups)),
    )
    small, cut = jaxcomp.linen.load(tmp_path / "m", module)
    summary = jaxcomp.linen.summary(small, cut, TOKENS)
    assert summary.macs / summary.original_macs == pytest.approx(
        float(jaxcomp.progress(state).macs)
    )
    assert 0.4 < summary.macs / summary.original_macs <= 0.6
    assert name not in summary.left_float
    expected = jax.jit(model.apply)({"params": params}, TOKENS)
    assert_close(jax.jit(small.apply)(cut, TOKENS), expected, 0.03)  # An input may tip over a tie.


def test_a_group_of_many_channels_counts_towards_multiple_of():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return pieces.fused(pieces.fused_qkv(x))

    assert grouping_of(groups_of(Net(), normal(0, 2, 3, 4))).channels == (4, 1)


@pytest.mark.parametrize("extra", ["weight", "constant", "output"])
def test_a_call_that_tells_the_steps_channels_apart_is_refused(tmp_path, extra):
    def model(params, x, extra=None):
        def step(x, w):
            h = jax.nn.relu(x @ w["up"]) * (np.arange(6) if extra == "constant" else 1)
            x += h @ w["down"] + (h @ w["side"] if extra == "weight" else 0)
            return x, h if extra == "output" else None

        x, hidden = jax.lax.scan(step, x, params)
        return x + jnp.einsum("sbh,hd->bd", hidden, params["down"][0]) if extra == "output" else x

    x, params = normal(0, 5, 4), {"up": np.array(normal(1, 2, 4, 6))}
    params |= {"down": normal(2, 2, 6, 4), "side": normal(3, 2, 6, 4)}
    params["up"][0, :, :2] = params["up"][1, :, 4:] = 0
    jaxcomp.save(tmp_path, *jaxcomp.shrink(model, params, jaxcomp.find_groups(model, params, x)))
    small, cut = jaxcomp.load(tmp_path, model)
    assert_close(small(cut, x), model(params, x))
    with pytest.raises(ValueError, match="Each step of a scan"):
        small(cut, x, extra=extra)


@pytest.mark.parametrize("traced", [False, True])
def test_a_scan_with_batch_norm_and_dropout_shrinks_for_both_modes(traced):
    class Block(nn.Module):
        train: bool

        @nn.compact
        def __call__(self, x, _=None):
            h = nn.relu(nn.BatchNorm(not self.train)(nn.Dense(6)(x)))
            return x + nn.Dense(4)(nn.Dropout(1e-7, deterministic=not self.train)(h)), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            axes, streams = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
            return nn.scan(Block, axes, split_rngs=streams, length=3)(train)(x)[0]

    x = normal(0, 8, 4)
    variables, small, cut = zeroed_and_shrunk(Net(), x, kwargs={"train": traced})
    assert small._apply.by_step
    assert_close(small.apply(cut, x), Net().apply(variables, x))
    options = {"train": True, "mutable": "batch_stats", "rngs": {"dropout": jax.random.key(0)}}
    assert_close(small.apply(cut, x, **options)[0], Net().apply(variables, x, **options)[0])


def test_a_transposed_conv_works_once_for_each_input_position():
    module = nn.ConvTranspose(5, (2, 2), (2, 2))
    variables = jax.eval_shape(module.init, jax.random.key(0), IMAGES)
    assert jaxcomp.linen.summary(module, variables, IMAGES).macs == IMAGES.size * 2 * 2 * 5
