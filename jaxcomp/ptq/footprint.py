"""The bytes and FLOPs of the engine's steps, as plain arithmetic on shapes.

Each function is for the layers that read one tensor of `inputs` features. Bytes are those on one
device, and their multiples are the ones that XLA's buffer assignment gives each compiled step.
`benchmarks.compile_70b` prints both.
"""

from collections.abc import Sequence

from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import solver, statistics
from jaxcomp.ptq.recipe import Recipe

# The passes over a weight, in elementwise operations, of plain rounding and of the scale search.
_ROUNDING_PASSES, _SEARCH_PASSES = 2, 10


def hessian_share(inputs: int) -> float:
    """The share of a Hessian that is computed and stored. The rest follows by symmetry."""
    upper = sum((stop - start) * (inputs - start) for start, stop in statistics.edges(inputs))
    return upper / inputs**2


def solved_rows(format_: Format, outputs: Sequence[int], inputs: int, devices: int) -> int:
    """The most rows in one solve, given each layer's outputs."""
    return sum(outputs) if solver.joins(format_, sum(outputs) * inputs, devices) else max(outputs)


def drift_rows(recipe: Recipe, outputs: Sequence[int], inputs: int, experts: int = 1) -> int:
    """The rows of the correction's statistics, or 0 without correction."""
    if not recipe.correction:
        return 0
    return inputs if experts > 1 else statistics.drift_rows(sum(outputs), inputs, len(outputs))


def batches_in_flight(platform: str) -> int:
    """How many batches are on a device at once, beside those that wait there."""
    return 1 if platform == "cpu" else 2


def statistics_bytes(recipe: Recipe, *, inputs: float, share: float) -> float:
    """The stored `share` of a float32 Hessian."""
    return 4 * share * inputs * inputs if recipe.needs_data else 0


def gathering_bytes(
    recipe: Recipe, platform: str, *, inputs: float, share: float, drift: float, weight: float
) -> float:
    """What adding a batch to the statistics takes. `weight` is the bytes of the float weight."""
    total = 4 * inputs * drift + weight if recipe.correction else 0
    if platform == "cpu" and recipe.needs_data:  # A CPU does not add to them in place.
        total += 4 * inputs * (share * inputs + drift)
    return total


def factoring_bytes(recipe: Recipe, platform: str, *, inputs: float, drift: float) -> float:
    """The whole Hessian, its Cholesky factor, and the `drift` rows that this device keeps."""
    if not recipe.needs_data:
        return 0
    squares = (2 if recipe.method == "gptq" else 1) + (1.25 if platform == "cpu" else 0)
    return 4 * inputs * (squares * inputs + 2 * drift)


def solver_bytes(
    recipe: Recipe, platform: str, *, inputs: float, drift: float, weights: float
) -> float:
    """The Cholesky factor, and the float32 copies of the `weights` that this device solves."""
    if not recipe.needs_data:
        return 10 * weights
    # A CPU's products also work on a copy of the factor, which XLA does not count.
    factors = 2 if platform == "cpu" else 1
    copies = 7 if recipe.method == "gptq" else 3
    return 4 * (inputs * (factors * inputs + 2 * drift) + copies * weights)


def stack_solver_bytes(
    recipe: Recipe, platform: str, *, inputs: float, outputs: float, drift: float
) -> float:
    """What one matrix of a stack takes, which is factored and solved in one step."""
    return max(
        factoring_bytes(recipe, platform, inputs=inputs, drift=drift),
        solver_bytes(recipe, platform, inputs=inputs, drift=drift, weights=outputs * inputs),
    )


def statistics_flops(*, inputs: int, drift: int, tokens: float, corrected_tokens: float) -> float:
    """The Hessian on all tokens, and the correction's statistics on those that it runs on."""
    products = 1 if drift == inputs else 2  # See `statistics.drift_rows`.
    hessian = hessian_share(inputs) * inputs * tokens
    return 2 * inputs * (hessian + products * drift * corrected_tokens)


def factoring_flops(recipe: Recipe, *, inputs: int) -> float:
    """A Cholesky factor for GPTQ, and another for the correction."""
    return ((recipe.method == "gptq") + bool(recipe.correction)) * inputs**3 / 3


def solver_flops(recipe: Recipe, *, outputs: int, inputs: int) -> float:
    """The float32 products of the sweep, of the corrected weight, and of the report's errors."""
    sweep = 1 if recipe.method == "gptq" else 0
    correction = 4 if recipe.correction else 0
    return (sweep + correction + (1 if recipe.needs_data else 0)) * outputs * inputs**2


def weight_passes(recipe: Recipe) -> int:
    """How often each weight goes through elementwise rounding, whose time FLOPs do not tell."""
    return _ROUNDING_PASSES + (_SEARCH_PASSES if recipe.search else 0)
