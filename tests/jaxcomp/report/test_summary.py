import jax

import jaxcomp
from tests.toys import mlp, mlp_params, normal, zero_groups

X = normal(0, 3, 32)


def test_counts_match_a_calculation_by_hand():
    quantizers = {"weights": jaxcomp.LearnedBits(4), "activations": jaxcomp.LearnedBits(6)}
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(32, 16, 8), X, exclude="fc2", **quantizers
    )
    groups = jaxcomp.find_groups(apply, params, X)
    params["model"], _ = zero_groups(params["model"], groups)
    apply, params = jaxcomp.pack(*jaxcomp.shrink(apply, params, groups))
    summary = jaxcomp.summary(apply, params, X)
    assert summary.layers == (
        ("fc1/w", "dense", 8, 16, 4, 6, 3 * 32 * 8, 3 * 32 * 8 * 24, 32 * 8 // 2 + 4),
        ("fc2/w", "dense", 8, 8, 32, 32, 3 * 8 * 8, 3 * 8 * 8 * 1024, 8 * 8 * 4),
    )
    assert summary.bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert summary.original_macs == 3 * (32 * 16 + 16 * 8)
    assert summary.original_bops == 1024 * summary.original_macs
    assert summary.original_bytes == 4 * (33 * 16 + 17 * 8)


def test_names_stay_text():
    name = "<script>[bold]&"
    summary = jaxcomp.summary(lambda p, x: x @ p[name], {name: normal(0, 32, 2)}, X)
    assert str(summary).count(name) == 2
    assert summary._repr_html_().count("&lt;script&gt;[bold]&amp;") == 2
    assert "<script>" not in summary._repr_html_()
