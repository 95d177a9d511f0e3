"""A padded batch with its mask calibrates as its examples do, each at its own length."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.trace import trace
from jaxcomp.ptq import marking, padding
from jaxcomp.ptq.segments import Operand
from jaxcomp.ptq.stages import Tracer
from tests.toys import assert_close, mlp, mlp_params, normal, random_variables

pytestmark = pytest.mark.filterwarnings("ignore:Not everything")

# The last example is all padding. Two lengths keep the unpadded runs to two shapes.
LENGTHS = np.array([7, 4, 4, 0])
RIGHT = np.arange(7) < LENGTHS[:, None]
X = normal(0, 4, 7, 8)
IDS = np.arange(1, 29).reshape(4, 7)


def mean(x, real):
    return (x * real[..., None]).sum(1) / real.sum(1, keepdims=True).clip(1)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, real):
        seen = real[:, None, None]
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=seen)
        return x + nn.Dense(8)(nn.gelu(x).reshape(-1, 8)).reshape(x.shape), None


class Encoder(nn.Module):
    """A class token, a scan over layers, flattened tokens, and two kinds of pooling."""

    @nn.compact
    def __call__(self, x, real):
        token = jnp.broadcast_to(self.param("token", nn.initializers.ones, (8,)), (len(x), 1, 8))
        x, real = (
            jnp.concat([token, x], axis=1),
            jnp.pad(real, [(0, 0), (1, 0)], constant_values=True),
        )
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = nn.scan(Block, in_axes=nn.broadcast, **options)()(x, real)
        pooled = nn.Dense(8)(x[:, 0]) + nn.Dense(8)(mean(x, real))
        return nn.Dense(8)(jnp.concat([x, jnp.broadcast_to(pooled[:, None], x.shape)], axis=-1))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x, real):
        last, xs = nn.RNN(nn.SimpleCell(8), return_carry=True, reverse=True, keep_order=True)(
            x, seq_lengths=real.sum(1)
        )
        return nn.Dense(8)(last), nn.Dense(8)(xs)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x, real):
        x = nn.Conv(8, (3,))(x * real[..., None])
        x = nn.Conv(8, (2,), padding="CAUSAL", kernel_dilation=2, feature_group_count=2)(x)
        x = nn.Conv(8, (2,), padding="VALID")(nn.max_pool(x, (2,), (2,)))
        return nn.Dense(8)(nn.ConvTranspose(8, (2,), (2,), padding="VALID")(x))


class Experts(nn.Module):
    """Tokens go to experts by sorting, and then by a one-hot product."""

    @nn.compact
    def __call__(self, x, real):
        first, second = (self.param(name, nn.initializers.ones, (2, 8, 8)) for name in "ab")
        x = x.reshape(-1, 8)
        expert = jax.lax.top_k(x[:, :2], 1)[1][:, 0]
        order = jnp.argsort(expert)
        y = jax.lax.ragged_dot(x[order], first, jnp.bincount(expert, length=2))
        x = jax.lax.cond(True, jnp.tanh, jnp.sin, jnp.zeros_like(y).at[order].add(y))
        chosen = jax.nn.one_hot(expert, 2)
        slots = chosen[..., None] * jax.nn.one_hot(chosen.cumsum(0).astype(int) - 1, len(x))
        y = jnp.einsum("ecn,enm->ecm", jnp.einsum("tec,tn->ecn", slots, x), second)
        return nn.Dense(8)(jnp.einsum("tec,ecm->tm", slots, y))


def sums(apply, params, batches, masks):
    """Each layer's XᵀX and number of tokens, over what calibration would count."""
    tracer, found = Tracer(apply), {}
    chosen = tracer.trace(params, Inputs(batches[0], {})).weights.by_leaf()
    if masks:
        tracer = Tracer(marking.marked(apply, frozenset(), chosen))
        real = padding.masks_of(masks, [Inputs(batch, {}) for batch in batches], [])
        batches = [(batch, {}, each) for batch, each in zip(batches, real, strict=True)]
    for batch in batches:
        inputs, weights = Inputs(batch, {}), paths.flatten(params)
        live = dict(enumerate(inputs.arrays()))
        for stage in tracer.stages(tracer.trace(params, inputs), chosen)[:-1]:
            made, data = stage.run(weights, live)
            live |= made
            product = stage.readers.products[0]
            count = len(product.data)
            if product.is_routed:
                x, experts, _ = jax.jit(product.routed)(*data[:count])
                x = np.asarray(x[:, 0]) * (np.asarray(experts) == np.arange(2)[:, None, None])
            else:
                x = np.asarray(jax.jit(product.tokens)(*data[:count]))
            x = x * np.asarray(data[count])[..., None] if masks else x
            old = found.get(stage.keys[0], (0, 0))
            found[stage.keys[0]] = old[0] + x.swapaxes(1, 2) @ x, old[1] + x.any(2).sum()
            weights |= {key: Operand(weights[key.leaf][key.position], None) for key in stage.keys}
    return found


@pytest.mark.parametrize(
    ("module", "real"),
    [
        (Encoder(), RIGHT[:, ::-1]),
        (Recurrent(), RIGHT),
        (Convolutional(), RIGHT),
        (Experts(), RIGHT),
    ],
    ids=["encoder", "recurrent", "convolutional", "experts"],
)
def test_every_layer_counts_the_tokens_that_it_would_without_padding(module, real):
    params = random_variables(module, X, real)
    short = np.stack([X[i, real[i]] for i in (1, 2)])
    apart = [(x, np.ones(x.shape[:2], bool)) for x in (X[:1], short)]
    expected = sums(module.apply, params, apart, None)
    actual = sums(module.apply, params, [(X, real)], [real])
    assert {k: n for k, (_, n) in actual.items()} == {k: n for k, (_, n) in expected.items()}
    assert_close(actual, expected)


def test_scales_smoothing_and_errors_are_those_of_the_unpadded_data():
    def run(x, **options):
        rows = []
        options |= {"scheme": "fp8", "smooth": 0.5, "correction": 0.5, "report": rows.append}
        _, packed = jaxcomp.quantize(mlp, floats, [(x,)], **options)
        weights = paths.packed(packed).values()
        return [(w.dequantize(), w.input_rounding) for w in weights], [row[2:4] for row in rows]

    floats, x = mlp_params(8, 8, 8), np.where(RIGHT[..., None], X, 1e3 * X)
    x[3] = np.nan
    assert_close(run(x, mask=[RIGHT]), run(X[RIGHT]), 1e-3)


def test_masks_follow_explicit_sharding():
    params = random_variables(Block(), X, RIGHT)
    chosen = [name for name in paths.flatten(params) if name.endswith("kernel")]
    function = marking.marked(Block().apply, frozenset(), chosen)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        inputs = jax.device_put((X, RIGHT), P("data"))
        graph = trace(function, params, Inputs((inputs, {}, [RIGHT[..., None], RIGHT]), {}))
    assert [mark.shape for _, mark in marking.marks([*graph.operations()])] == [(1, 28)] * 5


def test_each_input_can_have_its_own_mask():
    batch = Inputs((IDS, {"target": X[:, :5]}, X[:, 0, 0], "static"), {"table": X[:, 0]})
    (ids, target, label, table), *_ = padding.masks_of(lambda ids, *_: RIGHT * 1, [batch], [])
    assert (ids == RIGHT).all() and table is None
    assert target.ravel().tolist() == label.tolist() == [True, True, True, False]
    ((ids, target, *rest),) = padding.masks_of([(None, RIGHT[:, :5], None, None)], [batch], [])
    assert (target[..., 0] == RIGHT[:, :5]).all() and [ids, *rest] == [None] * 3


def dense(x):
    return x @ jnp.ones((x.shape[-1], 2))


def embed(*ids):
    return dense(sum(jnp.ones((99, 32))[each] for each in ids))


def tokens(x, *unused):
    return dense(x) if x.ndim > 2 else embed(x)


def table(*columns):
    x = jnp.concat([x.reshape(len(x), -1) for x in columns], axis=1)
    return dense(x - x.mean(1, keepdims=True))


def conv(x):
    """Channels come first."""
    window = (3,) * (x.ndim - 2)
    return jax.lax.conv(x, jnp.ones((2, x.shape[1], *window)), window, "SAME")


def image(x):
    return conv(jnp.moveaxis(x, -1, 1))


def signal(x):
    return conv(x[:, None] * 1.0)


def gated(x, real):
    """The mask also numbers the positions."""
    return embed(real.cumsum(1)), dense(x) * real[..., None]


def cut(x, lengths):
    return dense(x) * (np.arange(7) < lengths[:, None])[..., None]


def assert_sign(model, batches, sign):
    batches = [Inputs(batch, {}) for batch in batches]
    given = batches, [trace(lambda _, *inputs: model(*inputs), {}, batch) for batch in batches]
    assert padding.masks_of(True, *given) is None
    if sign is None:
        assert padding.masks_of(None, *given) is None
    else:
        with pytest.raises(ValueError, match=f"{sign}.*mask="):
            padding.masks_of(None, *given)


RNG = np.random.default_rng(0)
CAUSAL, STEPS = np.tri(7, dtype=bool), np.arange(32)
SIZES = RNG.integers(10, 30, (16, 1))
REAL, CENTRED = STEPS < SIZES, abs(STEPS - 16) < SIZES // 2
TEXT, FRAMES = RNG.integers(1, 99, (16, 32)), RNG.normal(size=(16, 32, 8))
PADDED = FRAMES * REAL[..., None]
FLAGGED = FRAMES * ((np.arange(8) < 5) | (RNG.random(FRAMES.shape) < 0.03))
LABELS = np.sort(RNG.integers(0, 2, 16))


@pytest.mark.parametrize(
    ("model", "inputs", "sign"),
    [
        (gated, (X, RIGHT), "input 1 is like a mask"),
        (tokens, (X, ~RIGHT[..., None] * np.float32(1)), "like a mask"),
        (tokens, (X, np.where(RIGHT, 0, -np.inf)[:, None, None]), "like a mask"),
        (tokens, (X, (RIGHT[:, None] & CAUSAL)[:, None]), "like a mask"),
        (tokens, (X, LENGTHS > 0), "like a mask"),
        (lambda x: embed(x["ids"]), ({"ids": IDS, "mask": RIGHT * 1},), "0/mask is like a mask"),
        (cut, (X, LENGTHS), "the lengths of its rows"),
        (embed, (IDS[:3] * RIGHT[:3],), "end with a run"),
        (embed, (np.where(RIGHT[:, ::-1], IDS, 99)[:3],), "start with a run"),
        (embed, (TEXT * (STEPS % 6 < 5) * REAL,), "end with a run"),
        (embed, (TEXT * (RNG.random(TEXT.shape) > 0.1) * REAL,), "end with a run"),
        (embed, (TEXT * CENTRED,), "end with a run"),
        (dense, ((X * RIGHT[..., None])[:3],), "end with a run"),
        (dense, (np.eye(20)[TEXT % 20] * REAL[..., None],), "end with a run"),
        (signal, ((X[..., 0] * RIGHT)[:3],), "end with a run"),
        (image, (PADDED[..., None],), "end with a run"),
        (conv, (PADDED.swapaxes(1, 2),), "end with a run"),
        (lambda x, y: dense(x) + dense(y).sum(1), (FRAMES[:, 0], PADDED), "input 1 end with a run"),
        (lambda x: dense(x.reshape(-1, 8)), (PADDED,), "end with a run"),
        (lambda x: dense(x.reshape(16, -1, 64)), (PADDED,), "end with a run"),
        (lambda x: jax.lax.map(dense, x.swapaxes(0, 1)), (PADDED,), "end with a run"),
        (lambda x: [dense(x[:, i]) for i in STEPS], (PADDED,), "end with a run"),
        (dense, (X[:, 0] * RIGHT[:, :1],), "last examples"),
        (image, (X[[0, 1, 1, 1], ..., None],), "last examples"),
        (dense, (X[[0, 1, 2, 0, 0, 0], 0],), "last examples"),
    ],
)
def test_padding_without_a_mask_is_noticed(model, inputs, sign):
    assert_sign(model, [inputs], sign)


UNPADDED = {
    "causal masks": (tokens, IDS, RIGHT | True, np.broadcast_to(CAUSAL, (4, 1, 7, 7)), CAUSAL),
    "full lengths": (cut, X, np.full(4, 7)),
    "labels and keys": (tokens, X, np.array([0, 1, 0, 1]), LENGTHS, jax.random.key(0)),
    "sorted labels": (tokens, FRAMES, LABELS),
    "labels looked up": (lambda x, y: dense(x[:, 0]) + embed(y), FRAMES, LABELS[::-1]),
    "labels as features": (table, FRAMES[:, 0], LABELS[::-1]),
    "token types": (embed, TEXT, ~REAL * 1),
    "flags of a table": (lambda x, flags: dense(x * flags), FRAMES[..., 0], TEXT % 2),
    "flags of positions": (lambda *xs: dense(jnp.stack(xs, -1)), FRAMES[..., 0], TEXT % 2),
    "rare last columns": (table, FLAGGED[:, 0]),
    "rare last features": (dense, FLAGGED),
    "as many features as positions": (dense, FLAGGED[:, :8]),
    "rare last categories": (lambda ids: table(jnp.ones((99, 4))[ids]), TEXT * REAL),
    "constant columns": (dense, np.pad(X[:, 0], [(0, 0), (0, 3)])),
    "sorted one-hot": (dense, np.eye(3)[[0, 0, 1, 1, *[2] * 12]]),
    "shuffled one-hot": (dense, np.eye(4)[TEXT % 4]),
    "running totals": (signal, RNG.poisson(1, (64, 32)).cumsum(1)),
    "indented text": (embed, TEXT * ((STEPS + SIZES) % 16 > 5)),
    "sparse": (dense, FRAMES * (RNG.random(FRAMES.shape) < 0.05)),
    "sparse and small": (dense, np.eye(4)[:, :2]),
    "rectified": (dense, np.maximum(normal(0, 64, 8), 0)),
    "even borders": (dense, np.pad(X, [(0, 0), (2, 2), (2, 2)])),
    "uneven borders": (image, (PADDED * (STEPS > 1)[:, None])[..., None]),
    "one dark edge": (image, np.concat([PADDED[:1], FRAMES[1:]])[..., None]),
    "ones": (embed, np.ones_like(IDS)),
}


@pytest.mark.parametrize("name", UNPADDED)
def test_unpadded_data_is_accepted(name):
    model, *inputs = UNPADDED[name]
    assert_sign(model, [tuple(inputs)], None)


def test_blank_rows_at_either_end_are_no_padding():
    assert_sign(dense, [((X * real[..., None])[:3],) for real in (RIGHT, RIGHT[:, ::-1])], None)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "looks padded"),
        (RIGHT, "a list with a mask for each batch"),
        ([RIGHT] * 2, "2 masks for 1 batches"),
        ([RIGHT.T], "not the leading axes"),
        ([LENGTHS], "True or 1"),
        ([RIGHT & False], "no position"),
        ([(RIGHT, None)], "each of the 1 inputs"),
        ([RIGHT], "cannot be followed through cond"),
    ],
)
def test_bad_masks_are_refused(mask, message):
    def apply(params, x):
        return mlp(params, jax.lax.cond(True, *[lambda: x.reshape(-1, 8)] * 2))

    with pytest.raises((TypeError, ValueError), match=message):
        jaxcomp.quantize(apply, mlp_params(8, 8), [(X * RIGHT[..., None],)], mask=mask)
