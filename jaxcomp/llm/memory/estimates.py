"""The memory that each part of a quantization takes, as formulas in the model's shapes.

The multiples of an array's size are those that XLA's buffer assignment gives each compiled stage.
`benchmarks.compile_70b` prints both.
"""

import math
import re
from typing import NamedTuple

import jax

from jaxcomp.llm import malloc, scoring
from jaxcomp.llm.data import batching, calibration
from jaxcomp.llm.job import snapshots
from jaxcomp.llm.settings import Job
from jaxcomp.ptq import statistics

# The MB that Python, JAX, its compiler and Orbax take on a CPU, for plain rounding, rounding with
# statistics, and GPTQ. Each is the highest figure of `benchmarks.large_models runtime`.
_RUNTIME = (358, 409, 472) if jax.__version_info__ < (0, 11) else (331, 347, 397)
# An allowance for an accelerator's libraries, which has not been measured.
_ACCELERATOR_RUNTIME = 6000


class Term(NamedTuple):
    """Bytes on each "device", on each "host", or on its "disk"."""

    name: str
    place: str
    formula: str
    numbers: str
    bytes: int


class Symbol(NamedTuple):
    value: float
    meaning: str


def _padded_tokens(job: Job, sequences: int) -> int:
    rows = batching.rows_per_device(sequences, job.length, job.shards) * job.shards
    return -(-sequences // rows) * rows * job.length


def symbols(job: Job) -> dict[str, Symbol]:
    config, recipe, shapes = job.config, job.recipe, job.config.projections().values()
    outputs, inputs = max(job.chosen.values(), key=lambda shape: shape[::-1])
    upper = sum((stop - start) * (inputs - start) for start, stop in statistics.edges(inputs))
    rows = batching.rows_per_device(max(job.samples, calibration.HELD_OUT), job.length, job.shards)
    drift = statistics.drift_rows(outputs, inputs, 1) if recipe.correction else 0
    scales = (job.dtype.itemsize + (not recipe.format.symmetric)) * recipe.groups(inputs) / inputs
    tokens, check = (_padded_tokens(job, count) for count in (job.samples, calibration.HELD_OUT))
    streams = 2 if recipe.correction and not job.layer_parallel else 1
    saved = job.working_dtype.itemsize * config.hidden * (streams * tokens + 2 * check) // job.hosts
    sharers = 1 if any(size % job.shards for shape in shapes for size in shape) else job.shards
    table = {
        "h": (config.hidden, "hidden size"),
        "f": (config.intermediate, "MLP size"),
        "V": (config.vocabulary, "vocabulary"),
        "A": (config.heads, "attention heads"),
        "B": (config.depth, "blocks"),
        "P": (sum(map(math.prod, shapes)), "weights in a block"),
        "M": (max(map(math.prod, job.chosen.values())), "weights in the largest layer"),
        "n": (inputs, "inputs of the widest layer"),
        "d": (drift, "rows of its correction's statistics"),
        "r": (drift // sharers if drift < inputs else drift, "those that a device then keeps"),
        "u": (round(upper / inputs**2, 4), "share of a Hessian that is stored"),
        "E": (1 if config.tied else 2, "embedding tables"),
        "w": (job.dtype.itemsize, "bytes of a stored weight"),
        "q": (round(recipe.format.grid.bits / 8 + scales, 4), "bytes of a quantized weight"),
        "a": (job.working_dtype.itemsize, "bytes of an activation"),
        "L": (job.length, "tokens in a sequence"),
        "T": (tokens, "calibration tokens"),
        "K": (check, "held-out tokens"),
        "t": (rows * job.length, "tokens that a device takes at a time"),
        "c": (job.token_bytes(False), "bytes that a waiting token takes"),
        "k": (job.token_bytes(True), "the same for a held-out token"),
        "S": (saved, "bytes of activations that a host saves after a block"),
        "s": (snapshots.part_bytes(saved), "bytes of them that it saves at a time"),
        "N": (job.shards, "devices that share a block"),
        "D": (sharers, "devices that split a weight: N, or 1 if N does not divide them all"),
        "G": (job.devices // job.shards, "blocks that are solved at once"),
    }
    return {name: Symbol(*entry) for name, entry in table.items()}


def terms(job: Job, known: dict[str, Symbol], writing_rows: int) -> dict[str, Term]:
    """Returns every term, with all activations on the device."""
    config, recipe, platform = job.config, job.recipe, job.machine.platform
    gptq, data = recipe.method == "gptq", recipe.needs_data
    cache = 2 * config.kv_heads * config.head_size
    on_cpu, copies = platform == "cpu", job.devices // job.shards
    runtime = _RUNTIME[data + gptq] if on_cpu else _ACCELERATOR_RUNTIME
    # Each device of its own compiles again, which on a CPU is about what GPTQ adds.
    runtime += (copies - 1) * (_RUNTIME[2] - _RUNTIME[0])
    # A CPU neither adds to a Hessian nor factors one in place.
    gathering = "4 * n * d + w * M" if recipe.correction else ""
    gathering = " + ".join(filter(None, [gathering, "4 * n * (u * n + d)" * (on_cpu and data)]))
    squares = (2 if gptq else 1) + 1.25 * on_cpu
    # Its matrix products also work on a copy of the factor, which XLA does not count.
    solving = f"4 * n * ({'2 * ' * on_cpu}n + 2 * r) + 28 * M / D" if data else "8 * M / D"
    formulas = {
        "runtime": ("host", f"{runtime} * 10**6"),
        "block weights": ("device", "(w + q) * P / D"),
        "prefetch": ("device", "w * P / D"),
        "layer weights": ("device", "(w + a) * M / D"),
        "cached activations": ("device", "(c * T + k * K) / N"),
        "Hessians": ("device", "4 * u * n * n" if data else "0"),
        "gathering": ("device", gathering or "0"),
        "forward pass": ("device", f"4 * a * M / D + t * max({16 if data else 12} * f, 4 * A * L)"),
        "factoring": ("device", f"4 * n * ({squares:g} * n + 2 * r)" if data else "0"),
        "solver": ("device", solving),
        "reading and writing": ("host", "w * M / D + G * q * P + s"),
        "holes in the heap": ("host", f"min({malloc.TRIM_BYTES}, c * T + k * K) / 2"),
        "embeddings": ("host", "w * E * V * h"),
        "head": ("host", "2 * a * V * h" if on_cpu else "(w + a) * V * h"),
        "scoring": ("device", f"V * (a * h + {16 * scoring.CHUNK})"),
        "freed logits": ("host", f"min({malloc.LARGEST_BLOCK}, V * {16 * scoring.CHUNK})"),
        "own text": ("device", f"a * (B * P + E * V * h + {writing_rows} * B * L * {cache})"),
        "progress": ("disk", "2 * S"),
    }
    result = {}
    for name, (place, formula) in formulas.items():
        numbers = re.sub(r"\b[A-Za-z]\b", lambda match: str(known[match[0]].value), formula)
        size = eval(
            numbers, {"__builtins__": {"max": max, "min": min}}
        )  # It holds only the numbers above.
        result[name] = Term(name, place, formula, numbers, math.ceil(size))
    return result


def stages(job: Job, writes: bool) -> dict[str, list[str]]:
    """The terms that are in memory together, beside the runtime and the cached activations."""
    always = ["block weights", "prefetch", "layer weights", "Hessians"]
    always += ["reading and writing", "holes in the heap"]
    return ({"writing text": ["own text"]} if writes else {}) | {
        "embedding": ["embeddings"],
        "calibrating": [*always, "gathering", "forward pass"],
        "factoring": [*always, "factoring"],
        "solving": [*always, "solver"],
        "reading the head": ["head"],
        "scoring": ["scoring", "freed logits"],
    }


def output_bytes(job: Job) -> int:
    """The bytes of the result's tensors."""
    config, recipe, size = job.config, job.recipe, job.dtype.itemsize
    block = config.block().values()
    ends = config.hidden * (1 + config.vocabulary * (1 if config.tied else 2))
    total = float(size * (ends + config.depth * sum(map(math.prod, block))))
    for outputs, inputs in job.chosen.values():
        scales = 2 if recipe.format.scales == "tensor" else outputs * recipe.groups(inputs)
        total += outputs * inputs * (recipe.format.grid.bits / 8 - size)
        total += scales * (size + (not recipe.format.symmetric) / 2) + 16
    return math.ceil(total)
