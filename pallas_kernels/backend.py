"""The one place that decides whether an op runs its reference or a kernel.

An op calls `choose` once, as it is traced, and hands the answer to `run` in each of its passes.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, Literal, get_args

import jax

from pallas_kernels import devices, rules, sharding, trial, tuned
from pallas_kernels.kernel import Case, Kernel

Implementation = Literal["reference", "gpu", "tpu", "gpu_interpret", "tpu_interpret"]

_LOWERING_PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}


def check_name(implementation: str | None) -> None:
    """Raises a ValueError if there is no such implementation."""
    names = get_args(Implementation)
    if implementation is not None and implementation not in names:
        raise ValueError(
            f"Unknown implementation {implementation!r}. "
            f"Use None to choose automatically, or one of {', '.join(map(repr, names))}."
        )


def _default() -> str | None:
    name = os.environ.get("JAXCOMP_IMPLEMENTATION") or None
    if name not in (None, "reference"):
        raise ValueError(f"JAXCOMP_IMPLEMENTATION can only be 'reference', not {name!r}.")
    return name


def is_automatic(implementation: str | None) -> bool:
    return (implementation or _default()) is None


def choose(
    implementation: Implementation | None,
    case: Case,
    *operands: jax.Array,
    obstacle: str | None = None,
    is_optional: bool = False,
) -> Kernel | None:
    """Returns the first kernel that can run one call of an op, or None for the reference.

    Args:
        implementation: What the caller asked for. None also passes over a kernel that does not gain
            on this device, or that fails a trial there.
        case: The call.
        *operands: The op's arrays, which tell the mesh.
        obstacle: Why none of the op's kernels can take these operands, if so.
        is_optional: Whether to return None, and not raise, if a forced platform has no kernel.

    Raises:
        ValueError: If the name is unknown, or forces a platform on which no kernel can run.
    """
    check_name(implementation)
    if (implementation or _default()) == "reference":
        return None
    mesh = sharding.mesh_of(*operands)
    device = mesh.abstract_device or jax.devices()[0]
    platform, _, interpret = (implementation or device.platform).partition("_")
    if platform not in _LOWERING_PLATFORMS:
        return None
    obstacle = obstacle or sharding.obstacle(mesh)
    listed = [] if obstacle else [each for each in case.kernels() if each.platform == platform]
    reasons = [each.obstacle_on(None if interpret else device) for each in listed]
    able = [
        tuned.applied(each, case.variant, device.device_kind)
        for each, reason in zip(listed, reasons, strict=True)
        if not reason
    ]
    if implementation is None:
        # Without a mesh, jit may still spread the program over any of the devices.
        if mesh.empty and len(devices.attached(device)) > 1:
            return None
        gaining = (each for each in able if each.suits and each.gains)
        return next((each for each in gaining if _is_sound(case, each, device)), None)
    if not able and is_optional:
        return None
    if not able:
        cause = obstacle or "; ".join(dict.fromkeys(map(str, reasons)))
        raise ValueError(
            f"implementation={implementation!r} cannot run here: {cause}. "
            "Pass implementation=None to fall back to the reference."
        )
    return dataclasses.replace(able[0], interpret=bool(interpret), forced=True)


def _is_sound(case: Case, kernel: Kernel, device: Any) -> bool:
    """Whether it passes a trial. A device that is only described can hold none."""
    own = [each for each in devices.attached(device) if each in jax.local_devices()]
    return not own or trial.passes(case.small(), kernel, own[0])


def run(
    kernel: Kernel | None,
    reference: Callable[..., Any],
    launch: Callable[..., Any],
    *operands: Any,
    **options: Hashable,
) -> Any:
    """Runs one pass of an op. Its derivative is always the reference's.

    Args:
        kernel: The answer of `choose`.
        reference: A function of the op's `reference` module. Its kernel has the same name in the
            back end's module beside it, which is imported only when it is needed, and takes the
            same arguments, `tiles=` and `interpret=`.
        launch: Called as `launch(kernel, *operands)`, to run the kernel on each shard.
        *operands: The operands of `reference`.
        **options: Its static keyword arguments.
    """
    if kernel is None:
        return reference(*operands, **options)
    return _run_kernel(kernel, reference, launch, tuple(options.items()), *operands)


# Under jit the platform is that of the operands, and not that of the default device.
@jax.jit(static_argnums=(0, 1, 2, 3))
def _run_kernel(
    kernel: Kernel,
    reference: Callable[..., Any],
    launch: Callable[..., Any],
    options: tuple[tuple[str, Hashable], ...],
    *operands: Any,
) -> Any:
    own = kernel.in_place_of(reference, **dict(options))
    if kernel.interpret:
        own = functools.partial(sharding.as_invariant, own)
    launched = functools.partial(launch, own)
    defined = functools.partial(reference, **dict(options))
    if kernel.forced:
        return rules.with_derivative(launched, defined)(*operands)

    def on_any_platform(*operands: Any) -> Any:
        """A machine with an accelerator can still compile this trace for its CPU."""
        branches = {_LOWERING_PLATFORMS[kernel.platform]: launched}
        return jax.lax.platform_dependent(*operands, default=defined, **branches)

    return rules.with_derivative(rules.in_short_batches(on_any_platform, defined), defined)(
        *operands
    )
