"""How much memory a job will take, worked out without running it."""

import os
from collections.abc import Iterable
from pathlib import Path

import jax

from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.memory import limits, planner
from jaxcomp.llm.memory.planner import Plan
from jaxcomp.llm.settings import Job
from jaxcomp.optim.plan import TrainingPlan, plan_training
from jaxcomp.ptq.recipe import GroupSize, Recipe

__all__ = ["Plan", "TrainingPlan", "plan_quantization", "plan_training"]


def plan_quantization(
    model: str | os.PathLike[str],
    *,
    scheme: str = "w4a16",
    method: str = "gptq",
    group_size: GroupSize = None,
    fast: bool = False,
    act_order: bool | None = None,
    search: bool | None = None,
    correction: float | None = None,
    smooth: float | None = None,
    damping: float = 0.01,
    calibration: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    length: int | None = None,
    ignore: str | Iterable[str] = (),
    devices: int | None = None,
    hosts: int = 1,
    layer_parallel: bool = False,
    memory_limit: int | str | None = None,
    host_memory_limit: int | str | None = None,
    platform: str | None = None,
) -> Plan:
    """Returns what `jaxcomp quantize` would need with these options, from config.json alone.

    The options up to `damping` are those of `jaxcomp.quantize`.

    Args:
      model: a name on the Hugging Face Hub, a folder, or the config.json in it.
      calibration: the file of text, which is not read. Without one, the model writes its own.
      samples: how many sequences to calibrate on.
      length: the tokens in each.
      ignore: patterns for layers that stay float.
      devices: how many there are on all hosts together. By default, this machine's on each host.
      hosts: how many processes share the job.
      layer_parallel: whether each device takes a block of its own.
      memory_limit: bytes, or a size such as "8GiB", for each device, or on a CPU for the process.
      host_memory_limit: the same for each process.
      platform: "cpu", "gpu" or "tpu", to plan for a usual one in place of this machine.
    """
    recipe = Recipe.of(
        scheme,
        method,
        group_size=group_size,
        fast=fast,
        act_order=act_order,
        search=search,
        correction=correction,
        smooth=smooth,
        damping=damping,
    )
    path, target = Path(model), limits.describe(platform, memory_limit, host_memory_limit)
    if devices is None:
        present = platform is None and target.platform != "cpu"
        devices = hosts * (jax.local_device_count() if present else 1)
    job = Job.of(
        Checkpoint(path.parent if path.name == "config.json" else model),
        recipe,
        target,
        has_text=calibration is not None,
        samples=samples,
        length=length,
        ignore=[ignore] if isinstance(ignore, str) else ignore,
        devices=devices,
        hosts=hosts,
        layer_parallel=layer_parallel,
    )
    return planner.make(job)
