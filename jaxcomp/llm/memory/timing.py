"""Estimates a job's time: its work, counted from shapes, over the speed of a device."""

import functools
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.data import calibration, own_text
from jaxcomp.llm.memory import constants, shapes
from jaxcomp.llm.models.block import weights as block_weights
from jaxcomp.llm.settings import Job
from jaxcomp.ptq import footprint

# The side of the product that is timed, and the seconds after which it is not repeated.
_CPU_SIDE, _ACCELERATOR_SIDE, _TIMING_SECONDS = 768, 8192, 0.15


class Duration(NamedTuple):
    """The seconds of each step of a job, and a phrase that says which speed they assume."""

    steps: dict[str, float]
    basis: str


def estimate(job: Job, writing_rows: int, output_bytes: int) -> Duration:
    """If the job is for this machine, a matrix product is timed on it first."""
    platform, speed = job.machine.platform, speed_of(job)
    if job.machine.is_present:
        basis = f"the {_rate(speed.flops)} of a product timed on this machine"
    else:
        basis = f"a nominal {_rate(speed.flops)} for each {speed.name}"
    if platform != "cpu":
        basis += "; its figures for accelerators are rough"
    return Duration(_steps(job, speed, writing_rows, output_bytes), basis)


def speed_of(job: Job) -> constants.Speed:
    speed = constants.SPEEDS[platform := job.machine.platform]
    if job.machine.is_present:
        return speed._replace(flops=_measure(job.working_dtype, platform))
    return speed


def _steps(
    job: Job, speed: constants.Speed, writing_rows: int, output_bytes: int
) -> dict[str, float]:
    spec, recipe, tokens, kinds = job.config, job.recipe, shapes.tokens(job), shapes.kinds(job)
    # A CPU's devices share its cores.
    devices = job.hosts if job.machine.platform == "cpu" else job.devices
    forward = factoring = solving = weights = token_flops = 0.0
    for kind, count in kinds.items():
        token_flops += count * kind.block.flops(job.length)
        weights += count * block_weights(kind.block)
        for readers in kind.readers():
            inputs, outputs, matrices = readers.inputs, readers.outputs, count * readers.count
            forward += (
                count
                * readers.active
                * footprint.statistics_flops(
                    inputs=inputs,
                    drift=footprint.drift_rows(recipe, outputs, inputs, readers.count),
                    tokens=tokens.calibration,
                    corrected_tokens=tokens.corrected,
                )
            )
            # Devices that share a block each factor all its Hessians, but for those of experts.
            copies = 1 if readers.count % job.shards == 0 else min(job.shards, devices)
            factoring += matrices * copies * footprint.factoring_flops(recipe, inputs=inputs)
            solving += matrices * footprint.solver_flops(
                recipe, outputs=sum(outputs), inputs=inputs
            )
    forward += token_flops * (tokens.calibration + tokens.corrected + 2 * tokens.held_out)
    rounding = speed.rounding * footprint.weight_passes(recipe) * weights
    table, rate = spec.vocabulary * spec.hidden, speed.flops
    source_bytes = job.dtype.itemsize * (weights + shapes.outer_weights(spec))
    programs = len({kind.block for kind in kinds})
    steps = {
        "starting": constants.STARTUP_SECONDS,
        "compiling": programs * constants.COMPILE_SECONDS[shapes.effort(job)],
        "calibrating": forward / (speed.forward * rate * devices),
        "solving": ((factoring + solving) / speed.solver + rounding) / (rate * devices),
        "scoring": 2 * 2 * table * tokens.held_out / (speed.forward * rate),
        "reading and writing": (source_bytes + output_bytes) / constants.DISK_BYTES_PER_SECOND,
    }
    if recipe.tune:  # A step runs the block and takes two gradients. Then all batches run again.
        flops = token_flops * (3 * recipe.tune * tokens.batch * job.shards + tokens.calibration)
        moving = speed.rounding * constants.TUNING_PASSES * recipe.tune * weights
        steps["tuning"] = (flops / speed.forward + moving) / (rate * devices)
    if job.survey_tokens:  # On the way back, a block runs again and takes two gradients.
        flops = token_flops * (job.survey_tokens + 3 * job.probe_tokens)
        steps["surveying"] = (flops + 6 * table * job.probe_tokens) / (speed.forward * rate)
    if writing_rows:
        steps["writing text"] = writing_seconds(job, speed, writing_rows)
    return steps


def writing_seconds(job: Job, speed: constants.Speed, rows: int) -> float:
    """Each position of each pass reads the whole model and, on average, half the cache."""
    blocks, table = job.config.blocks, job.config.vocabulary * job.config.hidden
    flops = (sum(block.flops(job.length) for block in blocks) + 2 * table) / speed.forward
    model = job.dtype.itemsize * sum(map(block_weights, blocks))
    model += job.working_dtype.itemsize * table
    seconds = 0.0
    for count in filter(None, (job.samples, calibration.HELD_OUT)):
        batches, width, pieces = own_text.layout(count, job.length)
        cache = min(rows, width) * shapes.cache_bytes(job) / 2
        # With caches for only part of a batch, every pass still multiplies all of it.
        steps = batches * -(-width // rows) * job.length / pieces
        step = width * pieces * flops + speed.reading * (model + cache)
        seconds += constants.TEXT_COMPILE_SECONDS + steps * step / speed.flops
    return seconds


@functools.cache
def _measure(dtype: np.dtype, platform: str) -> float:
    """The FLOPs a second of the quickest of a few products on the first local device."""
    side = _CPU_SIDE if platform == "cpu" else _ACCELERATOR_SIDE
    matrix = jax.device_put(np.ones((side, side), dtype), jax.local_devices()[0])
    product = jax.jit(jnp.matmul)
    product(matrix, matrix).block_until_ready()
    best, deadline = math.inf, time.perf_counter() + _TIMING_SECONDS
    while True:
        start = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        stop = time.perf_counter()
        best = min(best, stop - start)
        if stop > deadline:
            return 2 * side**3 / best


def _rate(flops: float) -> str:
    return f"{flops / 1e12:,.0f} TFLOP/s" if flops >= 1e13 else f"{flops / 1e9:,.0f} GFLOP/s"
