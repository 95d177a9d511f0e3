"""What `compress` is to make and how, with every default filled in. It takes only config.json."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcomp.llm import assignment, progress
from jaxcomp.llm.display import megabytes
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import resizing
from jaxcomp.llm.models.block import Block, weights
from jaxcomp.llm.models.resizing import Sizes
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.options import CompressOptions, JobOptions
from jaxcomp.llm.settings import Job, Machine
from jaxcomp.llm.shaping import CHANNELS
from jaxcomp.spelling import option


class _Defaults(NamedTuple):
    steps: int
    tokens: int  # that a device takes in a step
    chunk: int  # the tokens whose logits exist at once


_ON_A_CPU, _ON_AN_ACCELERATOR = _Defaults(300, 512, 128), _Defaults(1000, 4096, 1024)
# The share of the steps that comes after GPTQ, if there is anything to prune before it.
_FINISHING = 0.2
# Odd widths run slowly, even where no group needs whole ones.
_LEAST_MULTIPLE = 16


@dataclasses.dataclass(frozen=True)
class Compression:
    """One run of `compress`.

    Attributes:
      source: the float model.
      before_fading: that without the blocks and experts which are dropped.
      sizes: what the dimensions that shrink end as.
      job: the quantization of the pruned model. Until they are chosen, its blocks are a guess.
      quantizing: the options of that.
      batch: the sequences of a step, on all devices together.
      chunk: the tokens whose logits a device holds at once.
    """

    source: Spec
    before_fading: Spec
    sizes: Sizes
    job: Job
    quantizing: JobOptions
    steps: int
    batch: int
    chunk: int
    rate: float
    coreset: float | None
    gradient_bits: int | None

    @classmethod
    def from_options(
        cls, checkpoint: Checkpoint, options: CompressOptions, machine: Machine
    ) -> "Compression":
        quantizing = options.quantizing()
        with progress.muted():
            whole = Job.from_options(checkpoint, quantizing, machine)
            if "tensors" in vars(checkpoint):
                whole = whole.for_weights(checkpoint)
            if whole.recipe.takes_group_size:
                quantizing = dataclasses.replace(quantizing, group_size=whole.recipe.group_size)
            sizes = _Search(checkpoint, whole, quantizing).sizes(options)
        job = Job.from_options(_smaller(checkpoint, sizes), quantizing, machine)
        job = dataclasses.replace(job, dtype=whole.dtype)
        defaults = _ON_A_CPU if machine.platform == "cpu" else _ON_AN_ACCELERATOR
        batch = options.batch or job.devices * max(defaults.tokens // job.length, 1)
        if batch % job.devices:
            raise ValueError(
                f"{job.devices} devices cannot share a {option('batch')} of {batch} sequences."
            )
        if options.gradient_bits and job.hosts == 1:
            raise ValueError(f"{option('gradient_bits')} is for gradients between several hosts.")
        return cls(
            source=checkpoint.config,
            before_fading=_smaller(
                checkpoint, {n: x for n, x in sizes.items() if n not in CHANNELS}
            ).config,
            sizes=sizes,
            job=job,
            quantizing=quantizing,
            steps=options.steps or defaults.steps,
            batch=batch,
            chunk=min(defaults.chunk, batch // job.devices * job.length),
            rate=options.rate,
            coreset=options.coreset,
            gradient_bits=options.gradient_bits,
        )

    @property
    def pruning_steps(self) -> int:
        """Those before GPTQ."""
        return self.steps - int(_FINISHING * self.steps) if self.sizes else 0

    def rows(self, passes: int = 1) -> int:
        """How many rows of text it can use, if it sees each this often."""
        seen = max(self.steps * self.batch / passes, self.batch)
        return max(math.ceil(seen / (self.coreset or 1)), self.job.reserved)

    @property
    def own_rows(self) -> int:
        """How many the model writes."""
        return self.rows(passes=2)

    @property
    def shards(self) -> int:
        """The devices that share a matrix: all that hold a copy, or 1 if they do not divide it."""
        count = self.job.devices // (self.job.hosts if self.gradient_bits else 1)
        layers = (*self.source.layers().values(), *self.job.config.layers().values())
        return count if all(any(n % count == 0 for n in x.shape) for x in layers) else 1

    @property
    def dtype(self) -> np.dtype:
        """That of the activations. Their gradients would vanish in float16."""
        working = self.job.working_dtype
        return np.dtype(jnp.bfloat16) if working == np.float16 else working

    @property
    def tokens(self) -> int:
        """Those that a device takes in a step."""
        return self.batch // self.job.devices * self.job.length

    @property
    def keeps_products(self) -> bool:
        """Whether layers' outputs are saved for the backward pass: if they add little memory."""
        blocks = self.source.blocks
        return (
            self.tokens * sum(map(products, blocks)) * self.shards <= sum(map(weights, blocks)) * 2
        )

    def share(self, result: Spec) -> float:
        """That of the blocks' parameters which stays."""
        return sum(map(weights, result.blocks)) / sum(map(weights, self.source.blocks))


def products(block: Block) -> int:
    """The numbers that a block's dense layers make of one token."""
    return sum(layer.outputs for layer in block.layers().values() if not layer.experts)


@functools.lru_cache(maxsize=1)
def _droppable(checkpoint: Checkpoint) -> list[int]:
    numbers, raw = range(checkpoint.config.depth), checkpoint.raw_config
    return [n for n in numbers if resizing.can_keep(raw, [m for m in numbers if m != n])]


def _smaller(checkpoint: Checkpoint, sizes: Sizes) -> Checkpoint:
    """The model with these sizes. Of the blocks that can go, the smallest do."""
    small = checkpoint.resized(sizes)
    if depth := sizes.get("blocks"):
        old = small.config.blocks
        free = sorted(_droppable(checkpoint), key=lambda number: weights(old[number]))
        blocks = tuple(x for number, x in enumerate(old) if number not in free[: len(old) - depth])
        small = checkpoint.resized(sizes, range(depth))
        small.config = dataclasses.replace(small.config, blocks=blocks)
    return small


@dataclasses.dataclass(frozen=True)
class _Search:
    """Finds the largest shape within a budget, among those that a config and the formats allow."""

    checkpoint: Checkpoint
    whole: Job
    quantizing: JobOptions

    def sizes(self, options: CompressOptions) -> dict[str, int]:
        raw = self.checkpoint.raw_config
        known = resizing.dimensions(raw)
        names = [*options.prune] or [name for name in ("experts", "mlp") if name in known][:1]
        stops = {n: self._whole_blocks(n, x) for n, x in resizing.stops(raw, names).items()}
        cost, limit = (
            (self._share, options.keep) if options.size is None else (self._bytes, options.size)
        )
        assert isinstance(limit, int | float)
        path = _path(stops)
        if (place := _first(path, lambda sizes: cost(sizes) <= limit)) == len(path):
            raise ValueError(self._refusal(options, path[-1], [n for n in known if n not in stops]))
        sizes = path[place]
        for name, allowed in stops.items():  # The last cut may have left room in another.
            choices = [{**sizes, name: size} for size in allowed]
            sizes = choices[_first(choices, lambda sizes: cost(sizes) <= limit)]
        return {name: size for name, size in sizes.items() if size < known[name].size}

    def _whole_blocks(self, name: str, stops: list[int]) -> list[int]:
        """The sizes at which the inputs of every layer still fill the blocks of its format."""
        spec, axes = self.whole.config, resizing.dimensions(self.checkpoint.raw_config)[name].axes
        if name == "blocks":
            if self.quantizing.output == "gguf" and len({x.attention for x in spec.blocks}) > 1:
                raise ValueError(
                    f"llama.cpp tells the kinds of attention in a {spec.family} by their blocks' "
                    f"numbers, so no block can go. Give {option('prune')} something else."
                )
            return stops[: len(_droppable(self.checkpoint)) + 1]
        needs = {(stops[0], _LEAST_MULTIPLE)} if name in ("mlp", "residual") else set()
        for number, block in enumerate(spec.blocks):
            for layer in block.layers().values():
                format_ = self.whole.formats.get(spec.prefix(number) + layer.name)
                if format_ and axes.get(f"{layer.name}.weight") == -1:
                    needs.add((layer.inputs, format_.block))
        if name == "residual":
            needs |= {(spec.hidden, format_.block) for format_ in self.whole.tables.values()}
        fitting = (n for n in stops[1:] if not any(x * n // stops[0] % k for x, k in needs))
        return [stops[0], *fitting]

    def _share(self, sizes: Sizes) -> float:
        small = _smaller(self.checkpoint, sizes).config
        return sum(map(weights, small.blocks)) / sum(map(weights, self.whole.config.blocks))

    def _bytes(self, sizes: Sizes) -> int:
        job, small = self.whole, _smaller(self.checkpoint, sizes).config
        try:
            formats = assignment.assign(small, job.recipe, self.quantizing, True).formats
        except ValueError:  # A pattern names a block that is gone, so look among larger shapes.
            return 0
        small = small.with_cache_scales() if job.scales_cache else small
        return job.kind.nbytes(small, formats, job.dtype) + job.kind.overhead(self.checkpoint)

    def _refusal(self, options: CompressOptions, least: Sizes, others: list[str]) -> str:
        if options.size is None:
            works = option("keep", math.ceil(1000 * self._share(least)) / 1000)
        else:
            works = option("size", f"{math.ceil(self._bytes(least) / 1e5) / 10}MB")
        shape = described(least, ", with {},")
        more = f", or give {option('prune')} some of these as well: {', '.join(others)}"
        more = f"{more}. It replaces the default, so name that too" if others else ""
        return (
            f"No shape of this model meets the budget. The smallest{shape} has "
            f"{self._share(least):.1%} of the blocks' parameters, in "
            f"{megabytes(self._bytes(least))}. Pass at least {works}{more}."
        )


def described(sizes: Sizes, form: str = "{}") -> str:
    """Some sizes in words, within `form`. It is empty without any."""
    words = {
        "mlp": "MLPs {} wide",
        "heads": "{} key-value heads",
        "residual": "a residual stream {} wide",
        "experts": "{} experts",
        "blocks": "{} blocks",
    }
    text = " and ".join(words[name].format(size) for name, size in sizes.items())
    return text and form.format(text)


def _path(stops: Mapping[str, list[int]]) -> list[dict[str, int]]:
    """Ever smaller shapes. Each cuts the dimension that then still has most of its size."""
    cuts = [(size / sizes[0], name, size) for name, sizes in stops.items() for size in sizes[1:]]
    path = [{name: sizes[0] for name, sizes in stops.items()}]
    for _, name, size in sorted(cuts, reverse=True):
        path.append(path[-1] | {name: size})
    return path


def _first(shapes: list[dict[str, int]], fits: Callable[[Sizes], bool]) -> int:
    return bisect.bisect_left(shapes, True, key=fits)
