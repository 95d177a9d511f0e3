import itertools

import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.comm import levels
from jaxcomp.numerics import allocation
from tests.toys import normal


def cost(points, counts, chosen):
    above = np.searchsorted(chosen, points).clip(1)
    return float(counts @ ((chosen[above] - points) * (points - chosen[above - 1])))


def test_a_worked_case():
    grid, counts = np.arange(9, dtype=np.float32) / 8, np.float32([8, 6, 4, 2, 1, 1, 0, 0, 1])
    fitted = np.asarray(levels.fit(counts, 3, grid))
    assert fitted.tolist() == [0, 0.25, 0.5, 1] and cost(grid, counts, fitted) == 0.171875
    assert levels.fit(counts, 2, grid).tolist() == [0, 1]
    assert levels.exponential(3).tolist() == [0, 0.25, 0.5, 1]


@pytest.mark.parametrize("seed", range(3))
def test_no_levels_on_the_grid_beat_the_fitted_ones(seed):
    grid, counts = levels.GRID[::16], np.exp(2 * normal(seed, 17))
    every = (np.float32([0, *inner, 1]) for inner in itertools.combinations(grid[1:-1], 6))
    least = min(cost(grid, counts, each) for each in every)
    assert cost(grid, counts, np.asarray(levels.fit(counts, 4, grid))) == pytest.approx(least, 1e-5)


def test_a_sample_estimates_the_variance_of_very_uneven_buckets():
    buckets, chosen = normal(0, 3000, 128) ** 3 * np.exp(2 * normal(1, 3000, 1)), levels.GRID[::32]
    norms = abs(buckets).max(1)
    exact = cost((abs(buckets) / norms[:, None]).ravel(), np.repeat(norms**2, 128), chosen)
    sample = levels.sample(buckets, norms, jax.random.key(0))
    estimate = float(levels.variance(*sample, chosen))
    assert estimate == pytest.approx(exact, 0.1)
    assert cost(levels.GRID, levels.histogram(*sample), chosen) == pytest.approx(estimate, 1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_allocation_is_that_of_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes = np.outer(rng.integers(1, 100, 5), [2, 3, 4, 5])
    errors = np.outer(rng.lognormal(0, 2, 5), 4.0 ** -np.arange(4))
    budget, rows = errors[:, 2].sum() * 1.3, np.arange(5)
    choices = itertools.product(range(4), repeat=5)
    least = min(sizes[rows, c].sum() for c in choices if errors[rows, c].sum() <= budget * 0.999)
    chosen = allocation.cheapest(sizes, errors, budget)
    assert errors[rows, chosen].sum() <= budget and sizes[rows, chosen].sum() <= least


def test_bits_go_where_the_gradient_is():
    gradient = {"loud": normal(0, 2048), "quiet": normal(1, 64, 1024) / 100, "tiny": normal(2, 9)}
    bits = jaxcomp.choose_bits([gradient], 4)
    assert bits["loud"] > 4 > bits["quiet"] and bits["tiny"] == 32
    assert jaxcomp.choose_bits(iter([{"w": normal(0, 2048)}]), 5) == {"w": 5}
    assert jaxcomp.choose_bits([{"w": np.zeros(2048)}], 5) == {"w": 5}
    for samples, options, message in (
        ([gradient], {"error": 1e-9}, "Even 8 bits"),
        ([gradient], {"bits": 9}, "2 to 8"),
        ([], {}, "at least one"),
        (gradient, {}, "list of gradients"),
        ([{"w": np.full(2048, np.nan)}], {}, "w holds a NaN"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            jaxcomp.choose_bits(samples, **options)


def test_a_leaf_with_no_gradient_yet_keeps_the_plain_width():
    sample = {"a": np.zeros((64, 64), np.float32), "b": normal(0, 64, 64)}
    assert jaxcomp.choose_bits([sample], 4) == {"a": 4, "b": 4}
