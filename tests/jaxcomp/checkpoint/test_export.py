import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.checkpoint import stablehlo
from tests.toys import assert_close, mlp, mlp_params, normal, zero_groups

X = normal(0, 2, 128)


def read(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_the_file_is_small_and_runs_at_any_batch_size(tmp_path):
    quantizers = {"weights": jaxcomp.LearnedBits(4), "activations": jaxcomp.LearnedBits(8)}
    apply, params = jaxcomp.fake_quantize(mlp, mlp_params(128, 1024, 8), X, **quantizers)
    groups = jaxcomp.find_groups(apply, params, X)
    params["model"], _ = zero_groups(params["model"], groups)
    apply, params = jaxcomp.pack(*jaxcomp.shrink(apply, params, groups))
    jaxcomp.export(tmp_path / "new" / "model", apply, params, X)
    assert (tmp_path / "new" / "model").stat().st_size < jaxcomp.summary(
        apply, params, X
    ).bytes + 20_000
    exported = read(tmp_path / "new" / "model")
    assert exported.platforms == ("cpu", "cuda", "tpu")
    for batch in (1, 5):
        x = normal(1, batch, 128)
        assert_close(exported.call(x), jax.jit(apply)(params, x), 1e-2)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda p, x: mlp(p, x - x.mean(0)), "depends on the others"),
        (lambda p, x: mlp(p, x).sum(), "no batch axis"),
    ],
)
def test_a_model_that_mixes_examples_needs_a_fixed_batch(tmp_path, apply, message):
    params, path = mlp_params(128, 2), tmp_path / "model"
    path.write_text("earlier")
    with pytest.raises(ValueError, match=message):
        jaxcomp.export(path, apply, params, X)
    assert path.read_text() == "earlier"
    jaxcomp.export(path, apply, params, X, dynamic_batch=False)
    assert_close(read(path).call(X), apply(params, X))


def test_weights_past_a_programs_limit_follow_it_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(stablehlo, "_MOST_EMBEDDED", 1000)
    floats = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), mlp_params(128, 512, 8))
    pair, path = jaxcomp.pack(*jaxcomp.fake_quantize(mlp, floats, X)), tmp_path / ("[é]" * 63)
    with pytest.raises(ValueError, match="embed_weights=False"):
        jaxcomp.export(path, *pair, X, embed_weights=True)
    with pytest.warns(UserWarning, match="weights="):
        jaxcomp.export(path, *pair, X)
    model, weights = read(path), list(np.lib.npyio.NpzFile(path).values())
    assert len(model.mlir_module_serialized) < 20_000
    assert_close(model.call(X[:1], weights=weights), pair[0](pair[1], X[:1]), 0.02)


def test_an_embedding_and_integer_inputs(tmp_path):
    def apply(params, tokens):
        return params["table"][tokens].mean(1) @ params["head"] + tokens @ params["counts"]

    params = {"table": normal(0, 5, 4), "head": normal(1, 4, 2), "counts": normal(2, 3, 2)}
    params, tokens = jax.device_put((params, np.int32([[1, 4, 2], [0, 3, 3]])))
    apply, params = jaxcomp.fake_quantize(apply, params, tokens, activations=jaxcomp.LearnedBits())
    assert jaxcomp.summary(apply, params, tokens).left_float.keys() == {"counts"}
    jaxcomp.export(tmp_path / "model", apply, params, tokens)
    assert_close(read(tmp_path / "model").call(tokens), apply(params, tokens))
