"""The sizes of a job that both its memory and its time follow from."""

import collections
import dataclasses
import math
from typing import NamedTuple

from jaxcomp.llm.data import batching, calibration, own_text
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.settings import Job
from jaxcomp.numerics.formats import Format


@dataclasses.dataclass(frozen=True)
class Readers:
    """The quantized layers that read one tensor: its features, and the outputs of each.

    For stacks, `count` is the experts, and `active` those of them that a token goes to.
    """

    inputs: int
    outputs: tuple[int, ...]
    count: int
    active: int


class Kind(NamedTuple):
    """A block, and the format of each of its quantized layers. Equal ones cost the same."""

    block: Block
    formats: tuple[tuple[str, Format], ...]

    def readers(self) -> list[Readers]:
        layers, chosen = self.block.layers(), dict(self.formats)
        groups = ([layers[n] for n in group if n in chosen] for group in self.block.readers())
        return [
            Readers(each[0].inputs, tuple(x.outputs for x in each), each[0].count, each[0].active)
            for each in filter(None, groups)
        ]


class Tokens(NamedTuple):
    """Tokens on all devices together, with the padding that fills the last batch.

    Attributes:
      calibration: those that the layers are fitted to.
      corrected: those of them that the float model also runs on.
      held_out: those that both models are scored on.
      batch: those that one device takes at a time.
    """

    calibration: int
    corrected: int
    held_out: int
    batch: int


def kinds(job: Job) -> collections.Counter[Kind]:
    """The distinct blocks, and how many there are of each."""
    chosen, found = job.formats, collections.Counter[Kind]()
    for number, block in enumerate(job.config.blocks):
        names = {name: job.config.prefix(number) + name for name in block.layers()}
        found[Kind(block, tuple((n, chosen[at]) for n, at in names.items() if at in chosen))] += 1
    return found


def outer_weights(spec: Spec) -> int:
    """Those of the tensors outside the blocks. A tied head is not counted."""
    shapes = (s for name, s in spec.outer_shapes().items() if not (spec.tied and name == spec.head))
    return sum(math.prod(shape) for shape in shapes if len(shape) > 1)


def tokens(job: Job) -> Tokens:
    def batches(sequences: int, length: int = job.length) -> tuple[int, int]:
        """How many there are, and the tokens in each."""
        rows = batching.rows_per_device(sequences, length, job.shards, job.batch_tokens)
        rows *= job.shards
        return -(-sequences // rows), rows * length

    (count, size), (checks, check_size) = batches(job.samples), batches(calibration.HELD_OUT)
    share, openings = job.correction_share(job.samples * job.length), batches(job.openings, 1)
    return Tokens(
        calibration=count * size + math.prod(openings),
        corrected=math.ceil(share * count) * size + math.ceil(share * openings[0]) * openings[1],
        held_out=checks * check_size,
        batch=max(size, check_size) // job.shards,
    )


def cache_bytes(job: Job) -> int:
    """Those of all blocks' caches for one sequence of the model's own text."""
    _, _, texts = own_text.layout(max(job.samples, calibration.HELD_OUT), job.length)
    length = -(-job.length // texts)
    return texts * sum(block.attention.cache_bytes(length) for block in job.config.blocks)


def effort(job: Job) -> int:
    """0 for plain rounding, 1 for rounding with statistics, and 2 for GPTQ."""
    return job.recipe.needs_data + (job.recipe.method == "gptq")
