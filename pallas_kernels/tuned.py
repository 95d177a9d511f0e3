"""What `jaxcomp kernels` measured on a kind of device: the best tile sizes, and who was faster."""

import dataclasses
import functools
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from pallas_kernels.kernel import Kernel

_VERSION = 1


def path(device_kind: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    name = re.sub(r"\W+", "-", f"{device_kind} jax {jax.__version__}").lower()
    return folder / "jaxcomp" / "kernels" / f"{name}.json"


def applied(kernel: Kernel, variant: str, device_kind: str) -> Kernel:
    """Returns the kernel with its tuned `tiles` and measured `gains`, if there are any."""
    # Hosts with different files would compile different programs.
    if jax.process_count() > 1:
        return kernel
    if not (entry := _read(path(device_kind)).get((variant, kernel.backend))):
        return kernel
    for tiles in (kernel.tiles, *kernel.other_tiles):
        if dataclasses.asdict(tiles) == entry[0]:
            return dataclasses.replace(kernel, tiles=tiles, gains=entry[1])
    return kernel


def save(device_kind: str, kernels: Iterable[tuple[str, Kernel]]) -> Path:
    """Replaces the file with these variants' kernels."""
    entries = [
        {"variant": name, "backend": x.backend, "tiles": vars(x.tiles), "gains": x.gains}
        for name, x in kernels
    ]
    (file := path(device_kind)).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
        json.dump({"version": _VERSION, "kernels": entries}, draft, indent=1)
    os.replace(draft.name, file)
    _read.cache_clear()
    return file


@functools.cache
def _read(file: Path) -> dict[tuple[str, str], tuple[dict[str, Any], bool]]:
    try:
        if (saved := json.loads(file.read_bytes()))["version"] != _VERSION:
            raise ValueError(f"it has version {saved['version']}")
        if not all(type(x["tiles"]) is dict and type(x["gains"]) is bool for x in saved["kernels"]):
            raise ValueError("an entry's tiles or gains have the wrong type")
        return {(x["variant"], x["backend"]): (x["tiles"], x["gains"]) for x in saved["kernels"]}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        message = f"jaxcomp cannot use {file}: {error!r}. `jaxcomp kernels` writes it again."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}
