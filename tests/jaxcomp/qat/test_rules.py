"""Selection and the two rules, each against a direct calculation in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.graph.pruning.groups import grouping_of
from jaxcomp.numerics import bits_leaf
from jaxcomp.qat import fisher, published, scalars
from jaxcomp.qat.blocks import Blocks
from jaxcomp.qat.selection import Selector
from jaxcomp.qat.slots import Slots
from tests.toys import assert_close, mlp, mlp_params, normal

X = normal(0, 8, 4)


def select(sizes, scores, sparsity=None, macs=None, multiple=1):
    """Runs one period for each row of scores, and returns what is pruned in each family."""
    groups = grouping_of(jaxcomp.find_groups(mlp, mlp_params(4, *sizes, 2), X))
    budget = {"sparsity": sparsity, "macs": macs}
    selector = Selector(groups, len(scores), budget, Blocks(groups, multiple, 1))
    choose = jax.jit(lambda *arguments: selector.choose(*arguments, {}, None)[0])
    pruned = np.zeros(sum(sizes) + 1, bool)
    for period, score in enumerate(scores):
        fading = np.asarray(choose(np.append(score, 0).astype(np.float32), pruned, period))
        assert not (fading & pruned).any()
        pruned |= fading
    assert not pruned[-1]
    return np.split(pruned[:-1], np.cumsum(sizes)[:-1])


def test_selection_takes_the_lowest_scores_but_never_a_whole_family():
    first, second = select([3, 5], [[0.2, 0.1, 0.3, 9, 5, 8, 6, 7]], sparsity=0.5)
    assert first.tolist() == [True, True, False]
    assert second.tolist() == [False, True, False, True, False]


@pytest.mark.parametrize("seed", range(3))
def test_targets_are_met_in_blocks_whatever_the_scores(seed):
    scores = np.random.default_rng(seed).random((4, 100)) ** 8
    scores[seed] = [0, np.nan, np.inf][seed]
    assert sum(map(np.sum, select([64, 36], scores, sparsity=0.29))) == 29
    kept = [int((~p).sum()) for p in select([64, 36], scores, sparsity=0.5, multiple=8)]
    assert 42 < sum(kept) <= 50
    assert kept[0] % 8 == 0
    assert kept[1] % 8 == 0 or kept[1] == 36
    a, b = (int((~p).sum()) for p in select([64, 36], scores, macs=0.3))
    assert 0.3 * 2632 - 66 < 4 * a + a * b + 2 * b <= 0.3 * 2632


@pytest.mark.parametrize("mean", [2, 3.5, 4.25, 6, None])
def test_bit_allocation_is_optimal_for_layers_of_equal_cost(mean):
    loss = np.float32([1, 300, 0.02, 7])
    slots = Slots([], np.arange(4), np.ones(4, bool), np.float32([2] * 4), np.float32([6] * 4))
    choices = [b for b in itertools.product(range(2, 7), repeat=4) if np.mean(b) <= (mean or 4)]
    best = min(choices, key=lambda b: (loss / (2.0 ** (np.array(b) - 1) - 1) ** 2).sum())
    assert fisher.allocate_bits(slots, jnp.asarray(loss), jnp.ones(4), mean, 1.0).tolist() == [
        *best
    ]


def test_bits_go_to_cheap_layers_first():
    slots = Slots([], np.arange(2), np.ones(2, bool), np.float32([2, 2]), np.float32([8, 8]))
    bits = fisher.allocate_bits(slots, jnp.ones(2), jnp.array([1.0, 99.0]), 4.1, 1.0)
    assert bits.tolist() == [8, 4]


def test_the_gradient_for_bits_measures_the_slope_along_the_rounding_error():
    w, slope = normal(0, 4, 6), normal(1, 4, 6)
    eye = np.eye(4, dtype=np.float32)
    apply, params = jaxcomp.fake_quantize(
        lambda w, x: x @ w, w, eye, weights=jaxcomp.LearnedBits(4)
    )
    params["quant"][""]["w"]["bits"] = bits_leaf.leaf_for(4, midway=True)  # As geta sets it.
    gradient = jax.grad(lambda p: (apply(p, eye) * slope).sum())(params)["quant"]
    gradient = scalars.slopes(params["quant"], gradient)[""]["w"]["bits"]
    slots = Slots([], np.arange(1), np.ones(1, bool), np.float32([2]), np.float32([8]))
    expected = (7 * np.log(2) * ((apply(params, eye) - w) * slope).sum()) ** 2
    assert_close(
        fisher.rounding_loss(slots, jnp.array([4.0]), gradient), np.array([expected]), 1e-3
    )


def columns(tree):
    return np.vstack([tree["fc1"]["w"], tree["fc1"]["b"]]).astype(float)


def test_published_saliency():
    params, updates = mlp_params(4, 6, 2), mlp_params(4, 6, 2, seed=20)
    x, g = columns(params), -columns(updates)
    norm, slope = np.linalg.norm(x, axis=0), (x * g).sum(0)
    cosine = slope / norm / np.linalg.norm(g, axis=0)
    criteria = [norm, norm / 5, 1 + cosine, np.abs(slope), slope**2 / 2]
    groups = grouping_of(jaxcomp.find_groups(mlp, params, X))
    scores = published.group_scores(groups, paths.flatten(params), paths.flatten(updates))
    assert_close(scores[:-1], sum(0.2 * c / np.linalg.norm(c) for c in criteria))


def joint_step_by_loop(x, g, peak, steps_left):
    """Returns the width, the forget rate and the branches taken, for 2 to 5 bits from 4."""
    residual = np.round(x / (peak / 7)) - x / (peak / 7)
    residual[-1] = 0  # The bias is float.
    norm = np.linalg.norm
    cos_rate, cos_step = ((v * g).sum() / norm(v) / norm(g) for v in (x, residual))
    rate = 1 / steps_left if cos_rate >= 0 else 0.001 * norm(g) / (-cos_rate * norm(x))
    step, backed_off = peak, False
    if cos_step < 0:
        step = 0.9 * 0.999 * norm(g) / (rate * -cos_step * norm(residual))
        while step < peak / 15:
            rate, step, backed_off = rate * 0.8, step / 0.8, True
    return np.log2(peak / min(step, peak) + 1) + 1, rate, (cos_rate < 0, cos_step < 0, backed_off)


def test_published_joint_step():
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(4, 6, 2), X, weights=jaxcomp.LearnedBits(4)
    )
    groups, weights = grouping_of(jaxcomp.find_groups(apply, params, X)), params["model"]
    slots = Slots.of(params["quant"], groups, {"w": (2, 5)})
    fading, peak = np.array([1, 0, 1, 1, 0, 0, 0], bool), np.abs(weights["fc1"]["w"]).max()

    @jax.jit
    def step(updates):
        trees = paths.flatten(weights), paths.flatten(updates)
        bits = jnp.full(2, 4.0)
        return published.joint_step(groups, slots, params["quant"], bits, *trees, fading, 3)

    branches = set()
    for seed in range(30):
        size = np.float32(10.0 ** -(1 + seed % 3))
        updates = jax.tree.map(lambda u, size=size: size * u, mlp_params(4, 6, 2, seed=20 + seed))
        x, g = columns(weights)[:, fading[:-1]], -columns(updates)[:, fading[:-1]]
        bits, rate, branch = joint_step_by_loop(x, g, peak, 3)
        branches.add(branch)
        assert_close(step(updates)[:2], (np.array([bits, 4]), rate * fading), 1e-3)
    assert len(branches) >= 5
