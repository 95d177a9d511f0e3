"""Compares a kernel with its reference, on one case and outside any trace."""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels import devices
from pallas_kernels.kernel import Case, Kernel


class Trial:
    """A case's operands, on the default device, and the reference's result."""

    def __init__(self, case: Case) -> None:
        self.case, self.operands = case, jax.device_put(case.operands(np.random.default_rng(0)))
        self.reference = self.program(None)
        self._expected = self._values(self.reference)

    def program(self, kernel: Kernel | None) -> Callable[[], Any]:
        """Returns the compiled call of a kernel, or of the reference."""

        def run(reference: Callable[..., Any], *operands: Any, **options: Any) -> Any:
            if kernel is None:
                return reference(*operands, **options)
            return kernel.in_place_of(reference, **options)(*operands)

        return functools.partial(jax.jit(functools.partial(self.case.call, run)), *self.operands)

    def error(self, program: Callable[[], Any]) -> float:
        """The largest, over outputs, of the difference's norm as a share of the reference's."""
        pairs = zip(self._values(program), self._expected, strict=True)
        shares = [np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]
        return float(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).max())

    def fault(self, error: float) -> str:
        """Is empty if this error is small enough."""
        limit = self.case.tolerance
        return "" if error <= limit else f"differs by {error:.1e}, which is more than {limit:g}"

    def _values(self, program: Callable[[], Any]) -> list[np.ndarray]:
        values = jax.jit(self.case.values)(program(), *self.operands)
        return [np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(values)]


@functools.cache
def passes(case: Case, kernel: Kernel, device: Any) -> bool:
    """Whether a kernel gives the reference's result on this device. It warns once if not."""

    def attempt() -> str:
        with jax.default_device(device):
            trial = Trial(case)
            return trial.fault(trial.error(trial.program(kernel)))

    # A new thread has none of the caller's trace, mesh and settings.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(attempt)
    if jax.process_count() > 1 and "RESOURCE_EXHAUSTED" in str(done.exception()):
        done.result()  # It raises, as the other hosts may go on to compile another program.
    fault = f"raised {done.exception()!r:.400}" if done.exception() else done.result()
    if fault:
        warnings.warn(
            f"jaxcomp does not use its {devices.TITLES[kernel.backend]} kernel for {case.variant} "
            f"on this {device.device_kind}: on {case.size}, it {fault}. It takes the reference. "
            "Please report the output of `jaxcomp kernels`.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not fault
