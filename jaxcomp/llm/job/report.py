"""What a job says of itself in jaxcomp-report.json. The writer adds sizes, layers and checksums."""

import os
from collections.abc import Mapping
from typing import Any

from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.io import files
from jaxcomp.llm.io.checksums import REPORT_VERSION
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.job import fingerprint
from jaxcomp.llm.options import JobOptions
from jaxcomp.llm.scoring import Scores
from jaxcomp.llm.settings import Job
from jaxcomp.numerics import catalog
from jaxcomp.numerics.formats import Format


def of(
    job: Job,
    options: JobOptions,
    checkpoint: Checkpoint,
    data: Calibration,
    scores: Scores | None,
) -> dict[str, Any]:
    text, base = options.calibration, checkpoint.base
    file = files.local(text) if isinstance(text, str | os.PathLike) else None
    source = "file" if file is not None else "iterable" if job.has_text else "model"
    longest = max(map(len, data.sequences), default=job.length)
    return {
        "jaxcomp_report_version": REPORT_VERSION,
        "model": checkpoint.source.name,
        "revision": options.revision,
        "commit": checkpoint.source.commit,
        **({} if checkpoint.adapter is None else {"base": [base.name, base.commit]}),
        "settings": fingerprint.settings(job)
        | {"devices": job.devices, "layer_parallel": job.layer_parallel},
        "calibration": {
            "source": source,
            "file": None if file is None else str(file),
            "column": options.column,
            "seed": None if job.has_text else options.seed,
            "sequences": len(data.sequences),
            "length": job.length if job.has_text else longest,
            "tokens": sum(map(len, data.sequences)),
            "dtype": job.working_dtype.name,
        },
        "original_bytes": checkpoint.nbytes,
        "skipped": job.ignored,
        "left_float": {name: note for name, note in job.notes.items() if name not in job.formats},
        "unused": [*checkpoint.copied],
        "quality": None if scores is None else scores._asdict() | {"held_out": data.held_out},
    }


def formats_in(report: Mapping[str, Any]) -> dict[str, Format]:
    """The format of each layer in a finished report."""
    return {row["name"].partition("[")[0]: catalog.parse(row["scheme"]) for row in report["layers"]}
