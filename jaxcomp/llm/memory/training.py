"""The plan of `compress`: its two phases of training, and the quantization between them."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jaxcomp.llm import compression
from jaxcomp.llm.compression import Compression
from jaxcomp.llm.data.calibration import HELD_OUT
from jaxcomp.llm.memory import constants, hints, planner, shapes, timing
from jaxcomp.llm.memory.estimates import Estimates, Part
from jaxcomp.llm.memory.plan import Plan
from jaxcomp.llm.memory.quantity import named
from jaxcomp.llm.memory.timing import Duration
from jaxcomp.llm.models.block import weights
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.settings import Job
from jaxcomp.spelling import option

_MOST_DEVICES, _SHORTEST = 512, 128
_SHARED = "training runtime", "teacher", "saved activations", "logits and head"
_STAGES = {
    "pruning": (*_SHARED, "float student", "float backward pass"),
    "tuning codes": (*_SHARED, "packed student", "packed backward pass"),
}


def make(run: Compression) -> Plan:
    """Plans a run from its shapes alone. Nothing runs on a device."""
    job = run.job
    quantizing = planner.make(dataclasses.replace(job, has_text=True))
    writer = dataclasses.replace(job, config=run.source, samples=run.own_rows + HELD_OUT)
    at_once, parts = planner.writing_rows(writer), _parts(run)
    host, device = _peaks(run)
    if at_once:
        parts.append(text := Estimates(writer).own_text(at_once))
        on_cpu = job.machine.platform == "cpu"
        host = max(host, math.ceil(parts[0].size + text.size * on_cpu))
        device = max(device, math.ceil(text.size))
    terms, symbols = planner.described(parts, quantizing.symbols)
    stages = {n: [*x] for n, x in _STAGES.items() if run.sizes or n != "pruning"}
    problem = quantizing.problem or _problem(run)
    if not (problem or job.has_text or at_once):
        problem = hints.without_text(job, option("data", "FILE"))
    return dataclasses.replace(
        quantizing,
        peak_host_bytes=max(host, quantizing.peak_host_bytes),
        peak_device_bytes=max(device, quantizing.peak_device_bytes),
        disk_bytes=quantizing.disk_bytes
        + quantizing.output_bytes
        + sum(term.bytes for term in terms if term.place == "disk"),
        problem=problem,
        terms=terms + quantizing.terms,
        stages=stages | quantizing.stages,
        symbols=symbols,
        schedule=quantizing.schedule._replace(writing_rows=at_once),
        timing=functools.partial(_duration, run, quantizing, writer, at_once),
    )


def _parts(run: Compression) -> list[Part]:
    job, source, small = run.job, run.source, run.job.config
    on_cpu = job.machine.platform == "cpu"
    working = named("value_bytes", job.working_dtype.itemsize, "bytes of an activation")
    shards = named("sharers", run.shards, "devices that share one copy of the parameters")
    tokens = named("step_tokens", run.tokens, "tokens that a device takes in a step")
    full = named("all_weights", _weights(source), "weights in all blocks")
    left = named("kept_weights", _weights(small), "those that stay")
    start = named("trained_weights", _weights(run.before_fading), "those that are not dropped")
    ends = named("ends", shapes.outer_weights(source), "weights outside the blocks")
    block = max(source.blocks, key=weights)
    one = named("block", weights(block), "weights in a block")
    each = sum(
        2 * source.width + run.keeps_products * compression.products(x) for x in source.blocks
    )
    saved = named("saved", each, "numbers that both models' blocks keep of a token")
    unfused = block.forward_bytes(job.length, job.working_dtype.itemsize, "cpu")
    inside = named(
        "unfused", unfused, "bytes that a token takes inside a block, without fused attention"
    )
    logits = named("chunk_logits", run.chunk * source.vocabulary, "logits that exist at once")
    packed = named(
        "all_packed", job.kind.nbytes(small, job.formats, job.dtype), "bytes of the result"
    )
    own_ends = "residual" in run.sizes or bool(job.tables)
    megabytes = constants.CPU_TRAINING_MB if on_cpu else constants.ACCELERATOR_RUNTIME_MB
    gathered = working * ends * (job.devices > 1)
    trained_ends = 8 * ends / shards + 2 * working * ends if "residual" in run.sizes else 0
    return [
        Part(
            "training runtime",
            "host",
            named("compiler", megabytes * 10**6, "bytes of Python, JAX and its compiler"),
        ),
        Part("teacher", "device", working * (full + ends) / shards),
        Part("saved activations", "device", working * saved * tokens),
        Part("logits and head", "device", 16 * logits + gathered),
        Part("float student", "device", 8 * start / shards + trained_ends),
        Part("float backward pass", "device", 4 * inside * tokens + 3 * working * one),
        Part("packed student", "device", (8 * left + packed + working * ends * own_ends) / shards),
        Part("packed backward pass", "device", 4 * inside * tokens + (8 + 2 * working) * one),
        Part("checkpoints", "disk", 8 * (start + ends) + job.dtype.itemsize * (left + ends)),
    ]


def _weights(spec: Spec) -> int:
    return sum(map(weights, spec.blocks))


def _peaks(run: Compression) -> tuple[int, int]:
    """Those of training, on each host and on each device."""
    parts, job = {part.name: part for part in _parts(run)}, run.job
    stages = (x for name, x in _STAGES.items() if run.sizes or name != "pruning")
    device = max(sum(parts[n].size for n in x if parts[n].place == "device") for x in stages)
    shared = device * (job.devices // job.hosts) * (job.machine.platform == "cpu")
    return math.ceil(parts["training runtime"].size + shared), math.ceil(device)


def _problem(run: Compression) -> str | None:
    def fits(changed: Compression) -> bool:
        return not hints.excesses(changed.job, *_peaks(changed))

    def options() -> Iterator[str]:
        job, replace = run.job, dataclasses.replace
        if run.batch > job.devices and fits(replace(run, batch=job.devices)):
            yield option("batch", job.devices)
        lengths = (job.length >> i for i in range(1, (job.length // _SHORTEST).bit_length()))
        fitting = (
            n for n in lengths if fits(replace(run, job=replace(job, length=n), batch=job.devices))
        )
        if length := next(fitting, None):
            yield f"{option('length', length)} {option('batch', job.devices)}"
        if run.gradient_bits and fits(replace(run, gradient_bits=None)):
            yield f"no {option('gradient_bits')}"
        counts = (1 << i for i in range(_MOST_DEVICES.bit_length()) if (1 << i) % job.hosts == 0)
        more = (
            replace(run, job=replace(job, devices=n), batch=n * run.batch // job.devices)
            for n in counts
        )
        if changed := next(filter(fits, more), None):
            yield option("devices", changed.job.devices)

    if not (excesses := hints.excesses(run.job, *_peaks(run))):
        return None
    return hints.explained(excesses, [*options()])


def _duration(run: Compression, quantizing: Plan, writer: Job, at_once: int) -> Duration:
    job, (steps, basis) = run.job, quantizing.timing()
    speed = timing.speed_of(job)
    devices = job.hosts if job.machine.platform == "cpu" else job.devices

    def seconds(student: Spec, count: int) -> float:
        own, teacher = (sum(x.flops(job.length) for x in s.blocks) for s in (student, run.source))
        flops = (4 - run.keeps_products) * own + teacher + 6 * student.vocabulary * student.hidden
        moving = speed.rounding * constants.TUNING_PASSES * _weights(student)
        step = run.batch * job.length * flops / speed.forward + moving
        return count and constants.TRAINING_COMPILE_SECONDS + count * step / (speed.flops * devices)

    own = {
        "writing text": timing.writing_seconds(writer, speed, at_once) if at_once else 0,
        "pruning": seconds(run.before_fading, run.pruning_steps),
        "tuning codes": seconds(job.config, run.steps - run.pruning_steps),
    }
    return Duration({name: each for name, each in own.items() if each} | steps, basis)
