"""A compressed NNX module behaves as the user's did: methods, attributes, caches and adapters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.graph import paths
from tests import needs
from tests.toys import assert_close, normal, zero_groups

nnx = needs.nnx()
pytestmark = pytest.mark.nnx

X, Z = normal(0, 8, 6), normal(1, 8, 4)
COARSE = {"weights": jaxcomp.LearnedBits(4), "activations": jaxcomp.LearnedBits(4)}


class AutoEncoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.enc = nnx.List([nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)])
        self.dec, self.temperature = nnx.Linear(4, 6, rngs=rngs), 1.0

    def encode(self, x):
        return nnx.tanh(self.enc[1](nnx.relu(self.enc[0](x))))

    def decode(self, z):
        return self.dec(z) / self.temperature

    def __call__(self, x):
        return self.decode(self.encode(x))

    def settle(self, x):
        turns = 0
        while abs(x := self(x)).max() > 1e9 or turns < 2:
            turns += 1
        return x, turns

    def stream(self, x):
        yield from (self(x), self(2 * x))

    def spin(self, x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, self(c[1])), (0, x))[1]

    def peek(self, z):
        return z @ self.dec.kernel[...] if z.sum() < 1e9 else None

    def describe(self, hot):
        self.temperature = hot
        earlier = self.seen.get_value() if hasattr(self, "seen") else ()
        self.seen = nnx.Intermediate((*earlier, self.decode(Z)))
        return {"name": "auto", "decoder": self.dec}

    def forget(self):
        self.dec.kernel[...] *= 0

    @property
    def origin(self):
        return self.decode(jnp.ones(4))


def zeroed(module, groups):
    state = nnx.state(module)
    leaves, _ = zero_groups(paths.flatten(state.get("model", state)), groups)
    prefix = "model/" * ("model" in state)
    nnx.update(module, paths.replace(state, {prefix + name: x for name, x in leaves.items()}))
    return module


@pytest.fixture(scope="module")
def packed():
    return jaxcomp.nnx.pack(jaxcomp.nnx.fake_quantize(AutoEncoder(), X, **COARSE))


def test_every_way_in_is_compressed(packed):
    whole = packed(X)
    assert np.abs(whole - AutoEncoder()(X)).max() > 0.01
    for small in (packed, packed.model):
        assert_close(small(X), whole)
        assert_close(small.decode(small.encode(X)), whole)
        assert_close(small.dec(nnx.tanh(small.enc[1](nnx.relu(small.enc[0](X))))), whole)
    assert_close(nnx.jit(lambda part, z: part(z))(packed.dec, Z), packed.decode(Z))
    assert isinstance(packed.dec.kernel.get_value(), jaxcomp.QuantizedArray)
    assert_close(packed.origin, packed.decode(jnp.ones(4)))
    assert packed.dec.out_features == 6
    with pytest.raises(AttributeError, match="nothing"):
        packed.nothing()
    with pytest.raises(TypeError, match="method='dec'"):
        jaxcomp.nnx.summary(packed.dec, Z)


def test_loops_run_around_the_compressed_calls(packed):
    thrice = packed(packed(packed(X)))
    result, turns = packed.settle(X)
    assert_close([result, packed.spin(X)], [thrice, thrice])
    assert turns == 2
    assert_close([*packed.stream(X)], [packed(X), packed(2 * X)])
    with pytest.raises(ValueError, match="reads dec/kernel"):
        packed.peek(Z)


def test_attributes_are_set_from_outside_and_inside(packed):
    small, before = nnx.clone(packed), packed.decode(Z)
    small.temperature = 2.0
    assert_close(nnx.jit(lambda model: model.decode(Z))(small), before / 2)
    for count in (1, 2):
        found = small.describe(4.0)
        assert_close(small.seen.get_value(), (before / 4,) * count)
    assert (found["name"], small.temperature, packed.temperature) == ("auto", 4.0, 1.0)
    assert_close(found["decoder"](Z), before)
    with pytest.raises(ValueError, match="changes dec/kernel"):
        small.forget()


def test_the_modules_own_model_and_quant_come_first():
    class Outer(nnx.Module):
        def __init__(self):
            self.model, self.quant = AutoEncoder(), "mine"

        def __call__(self, x):
            return 2 * self.model(x)

    small = jaxcomp.nnx.fake_quantize(Outer(), X, **COARSE)
    assert_close(2 * small.model(X), small(X))
    assert small.quant == "mine"
    assert set(nnx.state(small)) == {"model", "quant"}


def test_transforms_and_subclasses_change_nothing(packed):
    class Transformed(AutoEncoder):
        def encode(self, x):
            hidden = nnx.remat(lambda layer, x: nnx.relu(layer(x)))(self.enc[0], x)
            return nnx.tanh(self.enc[1](hidden))

        @nnx.jit
        def predict(self, x):
            return self(x)

        def settle(self, x):
            return super().settle(x)[0], isinstance(self.dec, nnx.Linear)

    small = jaxcomp.nnx.fake_quantize(Transformed(), X, **COARSE)
    assert len(jaxcomp.nnx.find_groups(small, X)) == 8 + 4
    assert_close([small(X), small.predict(X)], [packed(X)] * 2)
    assert_close(small.settle(X), (packed.settle(X)[0], True))


def test_entry_points_keep_what_each_needs(tmp_path):
    calls = jaxcomp.Call(X, method="encode"), jaxcomp.Call(Z, method="decode")
    assert len(jaxcomp.nnx.find_groups(AutoEncoder(), X)) == 8 + 4
    module = jaxcomp.nnx.fake_quantize(AutoEncoder(), *calls, **COARSE)
    groups = jaxcomp.nnx.find_groups(module, *calls)
    assert len(groups) == 8
    jaxcomp.nnx.save(tmp_path, jaxcomp.nnx.pack(jaxcomp.nnx.shrink(zeroed(module, groups), groups)))
    small = jaxcomp.nnx.load(tmp_path, nnx.eval_shape(AutoEncoder))
    assert_close([small.encode(X), small.decode(Z)], [module.encode(X), module.decode(Z)])
    assert jaxcomp.nnx.summary(small, *calls).macs == 8 * (6 * 4 + 4 * 4 + 4 * 6)
    with pytest.raises(ValueError, match=r"enc/0/.* needs it whole"):
        small.enc[0](X)
    jaxcomp.nnx.export(tmp_path / "decoder.onnx", small, calls[1])
    rounded = jaxcomp.nnx.quantize(AutoEncoder(), [calls], scheme="w8a16")
    assert len(paths.packed(nnx.state(rounded))) == 3


class Decoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(11, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 8, 12, decode=False, rngs=rngs)

    def __call__(self, tokens, decode=False):
        x, mask = self.embed(tokens), None if decode else nnx.make_causal_mask(tokens)
        return x + self.attention(x, mask=mask, decode=decode)

    def by_token(self, tokens):
        self.attention.init_cache((*tokens.shape, 8))
        return jnp.concatenate([self(t[:, None], decode=True) for t in tokens.T], 1)


def test_a_cache_has_only_the_heads_that_are_left(tmp_path):
    tokens = np.random.default_rng(0).integers(11, size=(2, 3), dtype=np.int32)
    module = Decoder()
    groups = jaxcomp.nnx.find_groups(module, tokens)
    small, expected = jaxcomp.nnx.shrink(zeroed(module, groups), groups), module(tokens)
    assert_close(small.by_token(tokens), expected)
    small.attention.init_cache((2, 3, 8))
    state = jaxcomp.nnx.export(
        tmp_path / "step.onnx", small, tokens[:, :1], kwargs={"decode": True}, stateful=True
    )
    step = nnx.jit(lambda model, token: model(token[:, None], decode=True))
    assert_close(jnp.concatenate([step(small, token) for token in tokens.T], 1), expected)
    assert small.attention.cached_key.shape == state["attention/cached_key"].shape == (2, 3, 2, 3)


def test_a_model_whose_inputs_are_rounded_decodes_in_another_mode():
    class Switched(Decoder):
        def __call__(self, tokens):
            return super().__call__(tokens, self.attention.decode)

    tokens = np.random.default_rng(0).integers(11, size=(2, 3), dtype=np.int32)
    model = jaxcomp.nnx.fake_quantize(Switched(), tokens, **COARSE)
    expected, model.attention.decode = model(tokens), True
    model.attention.init_cache((2, 3, 8))
    assert_close(jnp.concatenate([model(token[:, None]) for token in tokens.T], 1), expected)


def test_a_call_that_sets_a_plain_attribute_is_exported(tmp_path):
    class Noting(AutoEncoder):
        def __call__(self, x):
            self.width = x.shape[-1]
            return super().__call__(x)

    jaxcomp.nnx.export(tmp_path / "model", module := Noting(), X)
    assert_close(
        jax.export.deserialize(bytearray((tmp_path / "model").read_bytes())).call(X), module(X)
    )


def test_geta_trains_adapters_and_bits_on_a_frozen_base():
    rngs = nnx.Rngs(0)
    layers = (nnx.LoRALinear(*sizes, lora_rank=2, rngs=rngs) for sizes in ((6, 8), (8, 4)))
    module = jaxcomp.nnx.fake_quantize(nnx.Sequential(next(layers), nnx.gelu, next(layers)), X)
    groups, base = jaxcomp.nnx.find_groups(module, X), module.layers[0].kernel[...]
    with pytest.raises(ValueError, match="wrt="):
        nnx.Optimizer(module, jaxcomp.geta(optax.adam(0.03), groups, steps=20), wrt=nnx.LoRAParam)
    tx = jaxcomp.geta(optax.adam(0.03), groups, steps=20, sparsity=0, bits=(5, 5))
    optimizer = nnx.Optimizer(module, tx, wrt=nnx.LoRAParam)

    @nnx.jit
    def step(module, optimizer):
        loss, grads = nnx.value_and_grad(
            lambda module: jnp.mean((module(X) - Z) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )(module)
        optimizer.update(module, grads)
        return loss

    losses = [step(module, optimizer) for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0]
    assert (module.layers[0].kernel[...] == base).all()
    assert {row.weight_bits for row in jaxcomp.nnx.summary(module, X).layers} == {5}


def test_a_container_of_submodules_cannot_be_changed(packed):
    with pytest.raises(TypeError, match="does not support item assignment"):
        packed.enc[0] = nnx.Linear(6, 8, rngs=nnx.Rngs(1))
