"""The memory that each part of a quantization takes.

The block, the formats and the engine each give their own bytes. They are asked in named
quantities, so each figure carries the formula that made it.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from jaxcomp.llm import malloc, scoring
from jaxcomp.llm.memory import constants, shapes
from jaxcomp.llm.memory.quantity import named
from jaxcomp.llm.memory.shapes import Kind, Readers
from jaxcomp.llm.models.block import weights as block_weights
from jaxcomp.llm.settings import Job
from jaxcomp.ptq import footprint, stacks

Place = Literal["device", "host", "disk"]
RUNTIME, CACHED, PROGRESS = "runtime", "cached activations", "progress"
SURVEYED = "surveyed activations"

_THROUGHOUT = (
    *("block weights", "prefetch", "layer weights", "Hessians", "batches in flight"),
    *("reading and writing", "holes in the heap"),
)
# The terms that are in memory together, beside the runtime and the cached activations.
BLOCK_STAGES = {
    "calibrating": (*_THROUGHOUT, "gathering", "forward pass"),
    "factoring": (*_THROUGHOUT, "factoring"),
    "solving": (*_THROUGHOUT, "solver"),
    "tuning": ("block weights", "prefetch", "reading and writing", "holes in the heap", "tuning"),
}


class Part(NamedTuple):
    """The bytes that something takes on each device, on each host, or on its disk."""

    name: str
    place: Place
    size: float


def stages(job: Job, writes_text: bool) -> dict[str, tuple[str, ...]]:
    return {
        **({"writing text": ("own text",)} if writes_text else {}),
        **({"surveying": ("survey", SURVEYED)} if job.survey_tokens else {}),
        **({"measuring the head": ("logits", "embeddings", SURVEYED)} if job.probe_tokens else {}),
        **({"quantizing the tables": ("table solver", "embeddings")} if job.tables else {}),
        "embedding": ("embeddings", *["lookup"] * (job.machine.platform != "cpu")),
        **{name: x for name, x in BLOCK_STAGES.items() if job.recipe.tune or name != "tuning"},
        "reading the head": ("head",),
        "scoring": ("scoring",),
    }


class Estimates:
    """A job's parts. Where blocks or layers differ, each part is that of the most costly one."""

    def __init__(self, job: Job) -> None:
        self._job, self._spec, self._platform = job, job.config, job.machine.platform
        self._tokens, self._kinds = shapes.tokens(job), shapes.kinds(job)
        self._stored = named("weight_bytes", job.dtype.itemsize, "bytes of a stored weight")
        self._working = named("value_bytes", job.working_dtype.itemsize, "bytes of an activation")
        self._hidden = named("hidden", self._spec.hidden, "hidden size")
        self._vocabulary = named("vocabulary", self._spec.vocabulary, "tokens in the vocabulary")
        self._ends_size = named(
            "ends", shapes.outer_weights(self._spec), "weights outside the blocks"
        )
        self._width = named(
            "width", self._spec.width, "numbers that a token takes to the next block"
        )
        self._batch = named("batch", self._tokens.batch, "tokens that a device takes at a time")
        self._parallel = named("parallel", job.devices // job.shards, "blocks solved at once")
        layers = (layer for kind in self._kinds for layer in kind.block.layers().values())
        sides = (n for layer in layers for n in (layer.shape[:1] if layer.experts else layer.shape))
        self._split = named(
            "split",
            1 if any(side % job.shards for side in sides) else job.shards,
            "devices that split a weight: all that share a block, or 1 if they do not divide it",
        )

    def parts(self, writing_rows: int) -> dict[str, Part]:
        """Returns every part by name, with all activations on the device."""
        found = [self.runtime(), *self._activations(), Part("factoring", "device", 0)]
        for kind in self._kinds:
            found += [*self._block(kind), self._survey(kind), self._tuning(kind)]
            for readers in kind.readers():
                found += (
                    self._experts(kind, readers)
                    if readers.count > 1
                    else self._layers(kind, readers)
                )
        found += [*self._ends(), self.own_text(writing_rows)]
        return _largest(found)

    def runtime(self) -> Part:
        on_cpu = constants.CPU_RUNTIME_MB
        megabytes = constants.ACCELERATOR_RUNTIME_MB
        if self._platform == "cpu":
            megabytes = on_cpu[shapes.effort(self._job)]
        size = named("libraries", megabytes * 10**6, "bytes of Python, JAX and its compiler")
        if self._parallel > 1:  # Each device compiles again, which is about what GPTQ adds.
            size += (self._parallel - 1) * ((on_cpu[2] - on_cpu[0]) * 10**6)
        return Part(RUNTIME, "host", size)

    def own_text(self, rows: int) -> Part:
        """The whole model, and a 16-bit key-value cache for this many sequences."""
        kinds = self._kinds.items()
        weights = sum(count * block_weights(kind.block) for kind, count in kinds)
        size = (
            self._stored * named("all_weights", weights, "weights in all blocks")
            + self._working * self._ends_size
            + named("rows", rows, "sequences that the model writes at once")
            * named("cache", shapes.cache_bytes(self._job), "bytes that all blocks cache for one")
        )
        return Part("own text", "device", size)

    def embedded_share(self) -> float:
        """The share of the cached activations that exists while the embedding is in memory."""
        return float(self._between_blocks() / self._waiting_values())

    def _waiting(self, streams: int) -> float:
        widest = max(kind.block.waiting_width(streams) for kind in self._kinds)
        widest += self._spec.width if self._job.keeps_inputs else 0
        models = "the quantized model" if streams == 1 else "both models"
        return named(f"waiting_{streams}", widest, f"numbers that a token keeps for {models}")

    def _counts(self) -> tuple[float, float]:
        """The tokens that only the quantized model runs on, and those that both run on."""
        tokens = self._tokens
        single, paired = tokens.calibration - tokens.corrected, tokens.corrected + tokens.held_out
        return (
            named("tokens_1", single, "calibration tokens that only the quantized model runs on"),
            named("tokens_2", paired, "those that both run on: corrected, or held out"),
        )

    def _waiting_values(self) -> float:
        single, paired = self._counts()
        return self._waiting(1) * single + self._waiting(2) * paired

    def _between_blocks(self) -> float:
        single, paired = self._counts()
        return self._width * (single + 2 * paired)

    def _activations(self) -> Iterator[Part]:
        job, waiting = self._job, self._working * self._waiting_values()
        shards = named("shards", job.shards, "devices that share a block")
        yield Part(CACHED, "device", waiting / shards)
        ahead = footprint.batches_in_flight(self._platform) - 1
        in_flight = ahead * self._working * self._waiting(2) * self._batch if ahead else 0
        yield Part("batches in flight", "device", in_flight)
        trim = named("trim", malloc.TRIM_BYTES, "bytes allocated before the heap is trimmed")
        yield Part("holes in the heap", "host", min(trim, waiting) / 2)
        hosts = named("hosts", job.hosts, "processes that share the job")
        # A save is deleted only once the next is whole.
        yield Part(PROGRESS, "disk", 2 * self._working * self._between_blocks() / hosts)

    def _block(self, kind: Kind) -> Iterator[Part]:
        weights = named("block", block_weights(kind.block), "weights in a block")
        yield Part(
            "block weights", "device", (self._stored * weights + self._packed(kind)) / self._split
        )
        yield Part("prefetch", "device", self._stored * weights / self._split)

    def _survey(self, kind: Kind) -> Part:
        """A whole block on one device and, for gradients, all that one sequence makes in it."""
        job = self._job
        weights = named("block", block_weights(kind.block), "weights in a block")
        size = kind.block.forward_bytes(job.length, job.working_dtype.itemsize, "cpu")
        one = named("length", job.length, "tokens in a sequence") * named(
            "unfused", size, "bytes that a token takes inside a block, without fused attention"
        )
        if not job.probe_tokens:
            return Part("survey", "device", (2 * self._stored + self._working) * weights + one)
        return Part("survey", "device", (2 * self._stored + 8) * weights + 6 * one)

    def _tuning(self, kind: Kind) -> Part:
        """Places, Adam's two moments, gradients and rounded weights, and a backward pass."""
        job = self._job
        weights = named("block", block_weights(kind.block), "weights in a block")
        size = kind.block.forward_bytes(job.length, job.working_dtype.itemsize, "cpu")
        each = named(
            "unfused", size, "bytes that a token takes inside a block, without fused attention"
        )
        return Part(
            "tuning",
            "device",
            (20 + self._working) * weights / self._split + 4 * each * self._batch,
        )

    def _packed(self, kind: Kind) -> float:
        layers = kind.block.layers()
        size = sum(
            layers[name].count
            * scheme.nbytes((layers[name].outputs, layers[name].inputs), self._job.dtype)
            for name, scheme in kind.formats
        )
        return named("packed", size, "bytes of a block's quantized weights")

    def _layers(self, kind: Kind, readers: Readers) -> Iterator[Part]:
        """The parts that depend on which layers are being solved."""
        job, recipe, platform = self._job, self._job.recipe, self._platform
        n, outputs = readers.inputs, readers.outputs
        inputs = named("inputs", n, "inputs of the layers that are being solved")
        joined = footprint.solved_rows(recipe.format, outputs, n, job.shards)
        rows = named("outputs", joined, "their outputs, in one solve")
        share = named("upper", footprint.hessian_share(n), "share of a Hessian that is stored")
        drift = named(
            "drift", footprint.drift_rows(recipe, outputs, n), "rows of the correction's statistics"
        )
        kept = drift / self._split if drift < inputs else drift
        weights = rows * inputs / self._split
        largest = named("widest", max(outputs), "the most outputs of one") * inputs / self._split
        sizes = {
            "layer weights": self._working * weights,
            "Hessians": footprint.statistics_bytes(recipe, inputs=inputs, share=share),
            "gathering": footprint.gathering_bytes(
                recipe,
                platform,
                inputs=inputs,
                share=share,
                drift=drift,
                weight=self._stored * rows * inputs,
            ),
            # The other model's weights, a product's copy of one, and the batch.
            "forward pass": self._working * (weights + largest) + self._forward(kind),
            "factoring": footprint.factoring_bytes(recipe, platform, inputs=inputs, drift=kept),
            "solver": footprint.solver_bytes(
                recipe, platform, inputs=inputs, drift=kept, weights=weights
            ),
        }
        yield from (Part(name, "device", size) for name, size in sizes.items())
        yield self._moving(kind, largest)

    def _experts(self, kind: Kind, readers: Readers) -> Iterator[Part]:
        """The same for stacks of experts, of which a device has its own and solves some at once."""
        job, recipe, platform, n = self._job, self._job.recipe, self._platform, readers.inputs
        inputs = named("inputs", n, "inputs of the layers that are being solved")
        rows = named("outputs", sum(readers.outputs), "their outputs, in one solve")
        share = named("upper", footprint.hessian_share(n), "share of a Hessian that is stored")
        drift_rows = footprint.drift_rows(recipe, readers.outputs, n, readers.count)
        drift = named("drift", drift_rows, "rows of the correction's statistics")
        count = readers.count // (1 if readers.count % job.shards else job.shards)
        own = named("experts", count, "experts on a device")
        together = stacks.at_once(platform, count, sum(readers.outputs), n)
        at_once = named("at_once", together, "those of them that are solved side by side")
        hessian = footprint.statistics_bytes(recipe, inputs=inputs, share=share)
        one, weights = hessian + 4 * inputs * drift, own * rows * inputs
        solver = footprint.stack_solver_bytes(
            recipe, platform, inputs=inputs, outputs=rows, drift=drift
        )
        sizes = {
            "layer weights": self._stored * weights,
            "Hessians": own * one,
            "gathering": 2 * one,
            # The other model's weights, the loop's copy of a stack, and the batch.
            "forward pass": 2 * self._stored * weights + self._forward(kind),
            "solver": at_once * (one + solver),
        }
        yield from (Part(name, "device", size) for name, size in sizes.items())
        yield self._moving(kind, weights / len(readers.outputs))

    def _forward(self, kind: Kind) -> float:
        job = self._job
        size = kind.block.forward_bytes(
            job.length, job.working_dtype.itemsize, self._platform, job.shards
        )
        return self._batch * named("forward", size, "bytes that a token takes inside a block")

    def _moving(self, kind: Kind, largest: float) -> Part:
        """One weight is being read, the blocks before are being written, and one batch saved."""
        job = self._job
        saved = self._working * self._width * self._batch * max(job.shards // job.hosts, 1)
        moving = self._stored * largest + self._parallel * self._packed(kind) + saved
        return Part("reading and writing", "host", moving)

    def _ends(self) -> Iterator[Part]:
        table = self._vocabulary * self._hidden
        job, size = self._job, self._stored * self._ends_size
        # Quantized tables stay packed, in at most 9 bits, and are expanded beside the float ones.
        packed = 2 if job.tables else 0
        yield Part("embeddings", "host", size + (self._stored + packed) * table if packed else size)
        tokens = named("surveyed", job.survey_tokens, "tokens that the survey runs on")
        yield Part(SURVEYED, "host", 2 * self._working * self._width * tokens)
        length = named("length", job.length, "tokens in a sequence")
        yield Part("logits", "device", 2 * self._working * table + 24 * length * self._vocabulary)
        rows = named("piece", constants.TABLE_WEIGHTS, "weights of a table that are solved at once")
        yield Part("table solver", "device", 40 * rows + 16 * self._hidden * self._hidden)
        copies = 2 * self._working if self._platform == "cpu" else self._stored + self._working
        copies = copies + self._working + packed if packed else copies
        yield Part("head", "host", copies * table)
        chunk = named("chunk", scoring.CHUNK, "tokens that are scored at a time")
        span = named("span", scoring.SPAN, "logits that are made for each of them at a time")
        heads = 2 * table if packed else table
        yield Part("lookup", "device", self._stored * heads)
        yield Part("scoring", "device", self._working * heads + 32 * chunk * span)


def _largest(parts: Iterable[Part]) -> dict[str, Part]:
    found: dict[str, Part] = {}
    for part in parts:
        if part.name not in found or part.size > found[part.name].size:
            found[part.name] = part
    return found
