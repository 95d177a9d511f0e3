"""Everything that differs between the supported versions of JAX."""

from typing import Any

from jax.extend import core

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
REMAT = frozenset({"remat2", "checkpoint"})
_BODY_PARAMETER = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    **dict.fromkeys(REMAT, "jaxpr"),
    **dict.fromkeys(CUSTOM_RULES, "call_jaxpr"),
}


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """Returns a jaxpr and its constants. Older versions keep these in a wrapper."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, [])


def called_jaxpr(eqn: core.JaxprEqn) -> Any | None:
    """Returns the body of an equation that calls it once on its own operands."""
    if eqn.primitive.name == "call_hi_primitive":
        raise NotImplementedError(
            "This model uses JAX's experimental hijax primitives, which hide its layers. Turn off "
            "jax_remat3, jax_scan3, jax_custom_vjp3 and jax_custom_jvp3."
        )
    name = _BODY_PARAMETER.get(eqn.primitive.name)
    return eqn.params[name] if name else None


def bind(eqn: core.JaxprEqn, operands: list[Any], **changes: Any) -> list[Any]:
    """Runs an equation on new operands, with some parameters changed."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(
            *operands, **eqn.primitive.get_bind_params(eqn.params | changes)
        )
    return list(result) if eqn.primitive.multiple_results else [result]
