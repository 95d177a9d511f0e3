"""`jaxcomp kernels`: a Markdown table of each kernel against its reference, or JSON."""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import platform
import sys
import textwrap
import time
from typing import Any

import jax

from pallas_kernels import check, devices, timing, tuned

_VERSION = 1
_TUNING_SECONDS = 360  # After which only the default tile sizes are timed.
_FAULT_LENGTH = 600
_TIMES = {
    "seconds": "Kernel, µs",
    "reference_seconds": "XLA, µs",
    "float_seconds": "Unquantized, µs",
    "limit_seconds": "Limit, µs",
}


def run(as_json: bool = False) -> str:
    """Prints each row as it is known, so that a crash leaves the earlier ones."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        results, report = _table()
    failed = [each for each in results if each.fault]
    summary = json.dumps(report) if as_json else f"\nAll {len(results)} checks passed."
    if not failed:
        return summary
    print(summary if as_json else "\n".join(["", *map(_cause, failed)]), flush=True)
    raise ValueError(
        f"{len(failed)} of {len(results)} checks failed. Please report the table. "
        "JAXCOMP_IMPLEMENTATION=reference avoids the kernels."
    )


def _table() -> tuple[list[check.Result], dict[str, Any]]:
    deadline, device = time.monotonic() + _TUNING_SECONDS, jax.local_devices()[0]
    versions = {name: importlib.metadata.version(name) for name in ("jaxcomp", "jax", "jaxlib")}
    report: dict[str, Any] = {
        "version": _VERSION,
        "packages": versions,
        "device": device.device_kind,
    }
    report |= {"limits": None, "checks": [], "not_checked": {}}
    listed = ", ".join(map(" ".join, versions.items()))
    print(f"{listed} on Python {platform.python_version()}, {platform.machine()}.")
    print(f"Device: {device.device_kind} ({' '.join(device.client.platform_version.split())}).")
    if obstacle := check.obstacle(device):
        print(f"Kernels run in the Pallas interpreter, and are not timed: {obstacle}.")
        for backend, title in devices.TITLES.items():
            if missing := devices.jax_obstacle(backend):
                print(f"The {title} kernels are not checked: {missing}.")
                report["not_checked"][title] = missing
        results, times = check.interpreted(), {}
    else:
        report["limits"] = (limits := timing.Limits.measure())._asdict()
        print(
            f"XLA reaches {limits.bytes_a_second / 1e9:,.0f} GB/s and "
            f"{limits.flops_a_second / 1e12:,.0f} TFLOP/s here. "
            f"No call takes less than {1e6 * limits.call_seconds:,.0f} µs."
        )
        results, times = check.measured(device, limits, deadline), _TIMES
    headings = "Kernel", "Operands", "Back end", "Error", *times.values(), "Result"
    print()
    _row(*headings)
    _row(*["---"] * len(headings))
    done = []
    for result in results:
        done.append(result)
        report["checks"].append(entry := _entry(result))
        error = "" if result.error is None else f"{result.error:.0e}"
        figures = (f"{1e6 * entry[name]:,.0f}" if entry[name] else "" for name in times)
        _row(
            entry["kernel"], entry["operands"], entry["backend"], error, *figures, _verdict(result)
        )
    if times:
        _keep(done, device.device_kind)
    return done, report


def _entry(result: check.Result) -> dict[str, Any]:
    case, kernel = result.case, result.kernel
    return {
        "kernel": case.variant,
        "operands": case.size,
        "backend": kernel.title,
        "interpreted": kernel.interpret,
        "tiles": vars(kernel.tiles),
        "fault": result.fault or None,
        "error": result.error if result.error != math.inf else None,
        **{name: getattr(result, name) for name in _TIMES},
    }


def _verdict(result: check.Result) -> str:
    if result.fault:
        return "FAILED"
    if not (result.seconds and result.reference_seconds):
        return "ok"
    unused = "" if result.kernel.gains else ", so not used"
    return f"ok, {result.reference_seconds / result.seconds:.2f} times XLA's speed{unused}"


def _keep(results: list[check.Result], device_kind: str) -> None:
    """Saves the tuned sizes, and turns off the kernels that lost or failed."""
    kernels = {each.case.variant: each.kernel for each in results if each.seconds}
    for each in results:
        if each.fault:
            kernels[each.case.variant] = dataclasses.replace(each.kernel, gains=False)
    if untried := sum(each.untried for each in results):
        print(f"\nThere was no time to try {untried} of the tile sizes.")
    try:
        print(f"\nLater programs will read {tuned.save(device_kind, kernels.items())}.")
    except OSError as error:
        print(f"\nThe tuning is not saved: {error}. Set XDG_CACHE_HOME to a writable folder.")


def _cause(result: check.Result) -> str:
    cause = textwrap.shorten(result.fault, _FAULT_LENGTH)
    return f"- {result.case.variant}, {result.case.size}, {result.kernel.title}: {cause}"


def _row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
