"""Reads finished blocks back as they were solved, so that a resumed job can run them again.

A shard has its smoothing folded in, which float16 cannot always do exactly. So the few arrays that
folding changes are kept beside it, and a replay gives the very activations that were lost.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcomp.graph import hosts
from jaxcomp.llm.io.writer import Writer
from jaxcomp.llm.job import array_file
from jaxcomp.llm.models.dense import Flat, Leaf
from jaxcomp.llm.settings import Job
from jaxcomp.numerics import quantized_array
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.numerics.scales import Scales
from jaxcomp.spelling import option

_NAME = re.compile(r"unfolded-[0-9]+\.(bin|json(\.tmp)?)")


def _index(folder: Path, number: int) -> Path:
    return folder / f"unfolded-{number}.json"


def arrays_of(block: Flat) -> dict[str, np.ndarray]:
    """The arrays of each leaf, which `packed` puts together again."""
    result: dict[str, np.ndarray] = {}
    for name, leaf in block.items():
        parts: dict[str, object] = {"": leaf}
        if isinstance(leaf, QuantizedArray):
            parts = {":words": leaf.words} | {f":{n}": x for n, x in leaf.scales._asdict().items()}
            if (rounding := leaf.input_rounding) is not None:
                parts |= {":smoothing": rounding.smoothing, ":input_scale": rounding.scale}
        result |= {name + part: np.asarray(x) for part, x in parts.items() if x is not None}
    return result


def keep_unfolded(folder: Path, number: int, solved: Flat, folded: Flat) -> None:
    """Saves the arrays of a block that folding replaced. Call it before the shard is written."""
    stored = arrays_of(folded)
    if changed := [(name, x) for name, x in arrays_of(solved).items() if stored.get(name) is not x]:
        array_file.write(_index(folder, number), changed)


def read_block(job: Job, folder: Path, number: int, writer: Writer | None) -> dict[str, Leaf]:
    """Returns a finished block on every host. Only host 0 has the `writer` and the files."""
    arrays: dict[str, Any] = {}
    with hosts.together():
        if writer is not None:
            arrays = arrays_of(writer.read_block(number))
            if (index := _index(folder, number)).exists():
                try:
                    arrays |= array_file.read(index)
                except ValueError as error:
                    raise ValueError(f"{error}. Pass {option('restart', True)}.") from error
    arrays, block = from_first_host(arrays), dict[str, Leaf]()
    for name, shape in job.config.blocks[number].shapes().items():
        if name in arrays:
            block[name] = arrays[name]
            continue
        format_ = job.formats[job.config.prefix(number) + name.removesuffix(".weight")]
        block[name] = packed(arrays, name, format_, shape, job.dtype)
    return block


def packed(
    arrays: Mapping[str, Any], name: str, format_: Format, shape: tuple[int, ...], dtype: np.dtype
) -> QuantizedArray:
    """The leaf of this name among `arrays_of` some."""
    scales = Scales._make(arrays.get(f"{name}:{part}") for part in Scales._fields)
    rounding = format_.rounding(*(arrays.get(f"{name}:{x}") for x in ("smoothing", "input_scale")))
    words, rows = arrays[f"{name}:words"], tuple(range(len(shape) - 1))
    return quantized_array.packed(words, scales, rounding, shape, dtype, rows, format_.grid)


def from_first_host(arrays: dict[str, Any]) -> dict[str, Any]:
    if jax.process_count() == 1:
        return arrays
    result = {}
    listed = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
    for name, dtype, shape in hosts.as_on_first(listed):
        own = arrays[name] if arrays else np.zeros(shape, dtype)
        content = multihost_utils.broadcast_one_to_all(own.ravel().view(np.uint8))
        result[name] = np.asarray(content, np.uint8).view(dtype).reshape(shape)
    return result


def delete(folder: Path) -> None:
    for path in [*folder.glob("unfolded-*")]:
        if _NAME.fullmatch(path.name):
            path.unlink()
