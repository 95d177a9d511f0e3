"""What a job settles before its first block. It is kept with the progress, and so made once."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.job import array_file, replay, survey, tables
from jaxcomp.llm.job.resume import Workspace
from jaxcomp.llm.progress import Track
from jaxcomp.llm.settings import Job
from jaxcomp.numerics import catalog
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.numerics.scales import storable
from jaxcomp.ptq.report import LayerReport
from jaxcomp.spelling import option
from pallas_kernels.grids import FP8

# Other text may have larger keys and values, and floats lose nothing by the spare range.
_CACHE_HEADROOM = 2
_SETTINGS = "settings"


class Prepared(NamedTuple):
    """What was settled, by the names that layers or tensors have in the checkpoint.

    Attributes:
      formats: that of each layer to quantize.
      tables: the embedding and the head, if they are quantized. They are on the host.
      reports: how those fared.
      cache_scales: the [1] scales of each block's keys and values.
    """

    formats: dict[str, Format]
    tables: dict[str, QuantizedArray]
    reports: list[LayerReport]
    cache_scales: dict[str, np.ndarray]


def of(
    job: Job,
    checkpoint: Checkpoint,
    data: Calibration,
    space: Workspace,
    resumes: bool,
    track: Track,
) -> Prepared:
    """Host 0 makes it, or reads it if the job `resumes`, and all hosts get it."""
    if not (job.survey_tokens or job.tables):
        return Prepared(dict(job.formats), {}, [], {})
    arrays: dict[str, Any] = {}
    with hosts.together():
        if jax.process_index() == 0 and resumes:
            try:
                arrays = dict(array_file.read(space.prepared))
            except ValueError as error:
                raise ValueError(f"{error}. Pass {option('restart', True)}.") from error
        elif jax.process_index() == 0:
            arrays = _made(job, checkpoint, data, space, track)
            array_file.write(space.prepared, arrays.items())
    arrays, spec = replay.from_first_host(arrays), job.config
    settings = json.loads(arrays[_SETTINGS].tobytes())
    formats = {name: catalog.parse(label) for name, label in settings["formats"].items()}
    shape = spec.vocabulary, spec.hidden
    return Prepared(
        formats,
        {
            f"{name}.weight": replay.packed(arrays, name, formats[name], shape, job.dtype)
            for name in job.tables
        },
        [LayerReport(*row) for row in settings["reports"]],
        {name: arrays[name] for name in settings["cache_scales"]},
    )


def _made(
    job: Job, checkpoint: Checkpoint, data: Calibration, space: Workspace, track: Track
) -> dict[str, np.ndarray]:
    found = None
    if job.survey_tokens:
        found = survey.run(job, checkpoint, data.sequences, space.spill, track)
    if job.budget is not None and found is not None:
        job = job.with_formats(job.budget.choose(found.effects))
    packed, reports, scales = {}, [], {}
    for name in job.tables:
        weight = checkpoint.tensors[f"{name}.weight"].read()
        packed[name], report = tables.quantize(job, name, weight, found)
        reports.append(report)
    if job.scales_cache and found is not None:
        for name, peak in found.peaks.items():
            scale = storable(jnp.array([_CACHE_HEADROOM * peak / FP8.high]), job.dtype)
            scales[name] = np.asarray(scale).astype(job.dtype)
    labels = {name: catalog.label(format_) for name, format_ in job.formats.items()}
    text = json.dumps({"formats": labels, "reports": reports, "cache_scales": [*scales]})
    return replay.arrays_of(packed) | scales | {_SETTINGS: np.frombuffer(text.encode(), np.uint8)}
