"""Names the cause when an optimizer cannot work on its part of the parameters alone."""

import contextlib
from collections.abc import Iterator

import jax
import optax

_PARTS = {"inner": "the model's own parameters", "quantizer_optimizer": "the quantizers' scalars"}
_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


def check_state(argument: str, state: optax.OptState) -> None:
    """Refuses a line search, which keeps a loss and a gradient that the rest of a step outdates."""

    def searches(node: object) -> bool:
        return isinstance(node, _SEARCHES)

    if any(map(searches, jax.tree.leaves(state, is_leaf=searches))):
        raise ValueError(
            f"The {argument} optimizer has a line search, as lbfgs does by default. geta and prune "
            f"cannot support that on a compressed model: it moves only {_PARTS[argument]}, and "
            "the loss that it searches depends on more. Use optax.lbfgs(rate, linesearch=None), or "
            "an optimizer such as Adam."
        )


@contextlib.contextmanager
def explained(argument: str) -> Iterator[None]:
    """Adds to an optimizer's own error what it was given, and what it must do without."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The {argument} optimizer of geta or prune failed with {error!r}. It sees only "
            f"{_PARTS[argument]}, so any function or gradient that update passes on must fit "
            "those. One that needs other parameters, such as lookahead, is not supported."
        ) from error
