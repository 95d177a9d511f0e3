"""Runs kernels beside their references on the default device, and tunes their tile sizes."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from pallas_kernels import cases, devices, timing
from pallas_kernels.kernel import Case, Kernel
from pallas_kernels.trial import Trial


@dataclasses.dataclass(frozen=True)
class Result:
    """One kernel on one case. Only a working size on an accelerator has times.

    Attributes:
        kernel: With the best tile sizes, and with `gains` as measured.
        fault: Empty if it agrees with the reference.
        error: None if it did not run.
        float_seconds: Those of a product with weights that were never quantized.
        limit_seconds: The least that the device's memory and arithmetic allow.
        untried: How many tile sizes there was no time for.
    """

    case: Case
    kernel: Kernel
    fault: str
    error: float | None = None
    seconds: float | None = None
    reference_seconds: float | None = None
    float_seconds: float | None = None
    limit_seconds: float | None = None
    untried: int = 0


def on_device(case: Case, device: Any) -> Kernel | None:
    """The kernel that a call would take there if it were forced."""
    own = (each for each in case.kernels() if each.platform == device.platform)
    return next((each for each in own if not each.obstacle_on(device)), None)


def obstacle(device: Any) -> str | None:
    """Why no kernel runs on this device, if none does."""
    own = [each for each in cases.AWKWARD[0].kernels() if each.platform == device.platform]
    reasons = [each.obstacle_on(device) for each in own]
    return None if None in reasons else "; ".join(map(str, reasons)) or "JAX sees no GPU or TPU"


def interpreted() -> Iterator[Result]:
    """Checks every kernel that this JAX has, in the Pallas interpreter."""
    for case in cases.AWKWARD:
        trial = functools.cache(functools.partial(Trial, case))
        for kernel in case.kernels():
            if not (kernel.obstacle or devices.jax_obstacle(kernel.backend)):
                yield _compared(case, dataclasses.replace(kernel, interpret=True), trial)[0]


def measured(device: Any, limits: timing.Limits, deadline: float) -> Iterator[Result]:
    """Checks the device's kernels, and tunes each for its share of the time until `deadline`."""
    for case in cases.AWKWARD:
        if kernel := on_device(case, device):
            yield _compared(case, kernel, functools.partial(Trial, case))[0]
    working = [(case, kernel) for case in cases.WORKING if (kernel := on_device(case, device))]
    for done, (case, kernel) in enumerate(working):
        share = (deadline - time.monotonic()) / (len(working) - done)
        try:
            yield _tuned(case, kernel, limits, time.monotonic() + share)
        except jax.errors.JaxRuntimeError as raised:  # As when the device is short of memory.
            yield Result(case, kernel, f"could not be timed: {raised}")


def _compared(case: Case, kernel: Kernel, trial: Callable[[], Trial]) -> tuple[Result, Any]:
    """Returns the result, and the kernel's program if it agrees."""
    try:
        error = trial().error(program := trial().program(kernel))
    except (
        Exception
    ) as raised:  # Whatever one kernel raises is a finding, and the others still run.
        return Result(case, kernel, f"{type(raised).__name__}: {raised}"), None
    fault = trial().fault(error)
    return Result(case, kernel, fault, error), None if fault else program


def _tuned(case: Case, kernel: Kernel, limits: timing.Limits, deadline: float) -> Result:
    trial = functools.cache(functools.partial(Trial, case))
    best, program = _compared(case, kernel, trial)
    if program is None:
        return dataclasses.replace(best, kernel=dataclasses.replace(kernel, gains=False))
    least, waiting = timing.seconds(program), [*kernel.other_tiles]
    while waiting and time.monotonic() < deadline:
        other = dataclasses.replace(kernel, tiles=waiting.pop(0))
        result, program = _compared(case, other, trial)
        if program is None and result.error is not None:  # A size may not fit, but never be wrong.
            return dataclasses.replace(result, kernel=dataclasses.replace(other, gains=False))
        if program is not None and (seconds := timing.seconds(program)) < least:
            best, least = result, seconds
    operands, reference = trial().operands, timing.seconds(trial().reference)
    unquantized = None
    if plain := case.in_float(*operands):
        unquantized = timing.seconds(functools.partial(jax.jit(plain[0]), *plain[1:]))
    moved = case.bytes_moved(operands, jax.eval_shape(trial().reference))
    return dataclasses.replace(
        best,
        kernel=dataclasses.replace(best.kernel, gains=least < reference),
        seconds=least,
        reference_seconds=reference,
        float_seconds=unquantized,
        limit_seconds=limits.seconds(moved, case.flops),
        untried=len(waiting),
    )
