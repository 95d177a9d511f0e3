"""What is to be quantized and how, with every default filled in. It takes only config.json."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcomp.llm import assignment
from jaxcomp.llm.budget import Budget
from jaxcomp.llm.data import batching
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.writer import Writer
from jaxcomp.llm.models.config import Json
from jaxcomp.llm.models.dense import Dense
from jaxcomp.llm.models.dtypes import working_dtype
from jaxcomp.llm.models.spec import Spec, text_config
from jaxcomp.llm.options import JobOptions
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.spelling import option

# The default samples and length.
_ON_A_CPU, _ON_AN_ACCELERATOR = (32, 512), (512, 2048)
# In progress that 0.1.0 saved, the length of the text that a model wrote only to be scored on.
_FIRST_RELEASE_LENGTH = 128
# The room for one batch's forward pass on an accelerator, and the most tokens that are worth it.
_FORWARD_BYTES, _MOST_BATCH_TOKENS = 2**31, 2**15
# The correction is a regression on a layer's inputs, so it needs a few tokens for each of them.
_CORRECTED_PER_INPUT, _LEAST_CORRECTED_SHARE = 4, 0.25
_MOST_OPENINGS = 2**15
# Gradients are taken on at least this many tokens, or this share of them. The head's Hessian is
# gathered from this many for each of its inputs.
_LEAST_PROBED, _PROBED_SHARE, _SURVEYED_PER_INPUT = 2048, 1 / 32, 2


class Machine(NamedTuple):
    """Limits in bytes, for each device and each process. On a CPU, the host's covers both.

    `is_present` is false for a platform that was only named, on which nothing may be run.
    """

    platform: str
    device_limit: int | None
    host_limit: int | None
    is_present: bool = False


def stated_dtype(raw: Json) -> object:
    """The one that a config.json gives its weights, or None."""
    keys = itertools.product((raw, text_config(raw)), ("dtype", "torch_dtype"))
    return next((config[key] for config, key in keys if config.get(key)), None)


@dataclasses.dataclass(frozen=True)
class Job:
    """One quantization.

    Attributes:
      kind: the writer.
      formats: that of each layer to quantize. With a budget they are a guess, until the layers
        have been measured.
      notes: why a layer is not in the format that was asked for.
      budget: the target size, if there is one.
      overhead: the bytes beside the tensors, for a result that is measured by its files.
      scales_cache: whether the key-value cache gets scales, which `config` then has.
      dtype: that of the stored weights.
      has_text: whether calibration text is given.
      samples: how many sequences it calibrates on, which is 0 if its recipe needs none.
      reserved: how many come before the held-out ones. It does not depend on the recipe.
      devices: how many there are on all hosts together.
      servable: whether the layers and the default group size were chosen to suit vLLM. It is false
        only for a job that goes on from the progress of 0.1.0, and so keeps that version's choices.
    """

    config: Spec
    recipe: Recipe
    machine: Machine
    kind: type[Writer]
    formats: Mapping[str, Format]
    notes: Mapping[str, str]
    budget: Budget | None
    overhead: int
    scales_cache: bool
    dtype: np.dtype
    has_text: bool
    samples: int
    reserved: int
    length: int
    devices: int
    hosts: int
    layer_parallel: bool
    servable: bool

    @classmethod
    def from_options(
        cls, checkpoint: Checkpoint, options: JobOptions, machine: Machine, servable: bool = True
    ) -> "Job":
        """Checks options against a model. Without `options.devices`, each host has one."""
        spec, raw, recipe = checkpoint.config, checkpoint.raw_config, Recipe.of(options)
        if checkpoint.is_packed:
            name = checkpoint.base.name
            raise ValueError(f"{name} is already quantized. Start from the float model.")
        devices, hosts = options.devices or options.hosts, options.hosts
        if devices % hosts:
            raise ValueError(f"{hosts} hosts cannot share {devices} devices evenly.")
        if options.layer_parallel and hosts > 1:
            raise ValueError(
                f"{option('layer_parallel', True)} runs on one host. Leave it out to use several."
            )
        assignment.check(recipe, options)
        recipe, kind, formats, menus, notes = assignment.assign(spec, recipe, options, servable)
        stated = stated_dtype(raw)
        dtype = jnp.dtype(stated if stated in ("bfloat16", "float16") else "float32")
        budget, scales_cache = None, options.kv_cache is not None
        spec = spec.with_cache_scales() if scales_cache else spec
        # This also refuses a family or a tokenizer that the output cannot hold.
        overhead = kind.overhead(checkpoint) if kind.IS_ONE_FILE or options.has_target else 0
        if options.has_target:
            assert not isinstance(options.size, str)
            has_tower = text_config(raw) != raw and not kind.IS_ONE_FILE
            is_guess = options.size is not None and (has_tower or stated is None)
            budget = Budget(
                options.size, options.bits, spec, kind, formats, menus, dtype, overhead, is_guess
            )
            formats = budget.choose()
        kind.check(spec, formats)

        needs_data = recipe.needs_data or scales_cache or budget is not None
        has_text = options.calibration is not None
        samples, length = _ON_A_CPU if machine.platform == "cpu" else _ON_AN_ACCELERATOR
        samples = options.samples or samples
        if not needs_data:
            LOG.info("This recipe needs no calibration. Text is used only to measure KL.")
            if not servable:
                samples, length = 0, length if has_text else _FIRST_RELEASE_LENGTH
        length = options.length or min(length, spec.context or length)
        spec.check_length(length)
        if budget is None:
            kind.warn(spec, formats)
        return cls(
            config=spec,
            recipe=recipe,
            machine=machine,
            kind=kind,
            formats=formats,
            notes=notes,
            budget=budget,
            overhead=overhead,
            scales_cache=scales_cache,
            dtype=dtype,
            has_text=has_text,
            samples=samples if needs_data else 0,
            reserved=samples,
            length=length,
            devices=devices,
            hosts=hosts,
            layer_parallel=options.layer_parallel,
            servable=servable,
        )

    def for_weights(self, checkpoint: Checkpoint) -> "Job":
        """Corrects what config.json could not tell, once the weights are at hand."""
        job = dataclasses.replace(self, dtype=checkpoint.dtype)
        if self.budget is None:
            return job
        spec, overhead = self.config, self.kind.overhead(checkpoint)
        if not checkpoint.predicts:
            raise ValueError(
                f"{checkpoint.source.name} has no {spec.head}, so no layer's effect on its output "
                f"can be measured. Choose a {option('scheme')}."
            )
        if spec.tied and spec.head in checkpoint.tensors:  # It differs, and stays float.
            overhead += self.kind.layer_bytes(None, checkpoint.tensors[spec.head].shape, job.dtype)
        budget = dataclasses.replace(
            self.budget, dtype=job.dtype, overhead=overhead, is_guess=False
        )
        return dataclasses.replace(job, budget=budget, overhead=overhead, formats=budget.choose())

    def with_formats(self, formats: Mapping[str, Format]) -> "Job":
        return dataclasses.replace(self, formats=formats)

    @property
    def chosen(self) -> dict[str, Dense]:
        """The blocks' layers that are quantized."""
        return {name: x for name, x in self.config.layers().items() if name in self.formats}

    @property
    def ignored(self) -> list[str]:
        """The others, and the head unless it is quantized."""
        spec = self.config
        head = [] if spec.head_table in self.formats else [spec.names.head]
        return [name for name in spec.layers() if name not in self.formats] + head

    @property
    def tables(self) -> dict[str, Format]:
        """The formats of the embedding and the head, if they are quantized."""
        return {name: self.formats[name] for name in self.config.tables() if name in self.formats}

    def folding_format(self, number: int) -> Format:
        """That of a block's formats which leaves the fewest places to fold smoothing into."""
        start, names = self.config.prefix(number), self.config.blocks[number].layers()
        own = filter(None, (self.formats.get(start + name) for name in names))
        return min(own, key=lambda each: each.scales_rows, default=self.recipe.format)

    @property
    def probe_tokens(self) -> int:
        """How many calibration tokens the layers' effects are measured on."""
        tokens = self.samples * self.length * (self.budget is not None)
        return min(max(_LEAST_PROBED, int(_PROBED_SHARE * tokens)), tokens)

    @property
    def survey_tokens(self) -> int:
        """How many the float model runs on before the first block is quantized."""
        tokens = self.samples * self.length
        wanted = self.scales_cache * max(_LEAST_PROBED, int(_PROBED_SHARE * tokens))
        if self.recipe.needs_data and self.config.head_table in self.formats:
            wanted = max(wanted, _LEAST_PROBED, _SURVEYED_PER_INPUT * self.config.hidden)
        return min(max(wanted, self.probe_tokens), tokens)

    @property
    def working_dtype(self) -> np.dtype:
        return working_dtype(self.dtype, self.machine.platform)

    @property
    def shards(self) -> int:
        """How many devices share each block."""
        return 1 if self.layer_parallel else self.devices

    @property
    def batch_tokens(self) -> int:
        """How many tokens a device takes at a time.

        An accelerator takes as many as fit in a fixed room. A memory limit plays no part, since
        the order of sums, and so the result's bytes, must not depend on it. A step of tuning
        takes one batch, and gains more from many small ones.
        """
        if (platform := self.machine.platform) == "cpu":
            return batching.TOKENS // (2 if self.recipe.tune else 1)
        size = self.working_dtype.itemsize
        each = max(
            block.forward_bytes(self.length, size, platform, self.shards)
            for block in self.config.blocks
        )
        tokens = min(max(_FORWARD_BYTES // each, batching.TOKENS), _MOST_BATCH_TOKENS)
        return tokens // (4 if self.recipe.tune else 1)

    @property
    def openings(self) -> int:
        """The most sequences of one token that are calibrated on beside the text.

        Attention rests on the huge activations of the first position, and the text has only one for
        each sequence. A small error can route a first token past the experts that make them, and
        tuning fits the few that it sees at the cost of others.
        """
        has_experts = any(each.experts for each in self.config.blocks)
        if not (self.recipe.tune or (self.recipe.method == "gptq" and has_experts)):
            return 0
        return min(self.samples * self.length // 4, _MOST_OPENINGS)

    def correction_share(self, tokens: int) -> float:
        """The share of this many calibration tokens that the float model also runs on."""
        if self.recipe.tune:
            return 1.0
        if not self.recipe.correction or not tokens:
            return 0.0
        least = _CORRECTED_PER_INPUT * max(layer.inputs for layer in self.chosen.values())
        return min(max(_LEAST_CORRECTED_SHARE, least / tokens), 1.0)

    @property
    def keeps_inputs(self) -> bool:
        """Whether a block's inputs are still needed once it is solved."""
        return self.layer_parallel or self.recipe.tune > 0

    def token_bytes(self, streams: int) -> int:
        """The most that one token's activations take while they wait, in this many models."""
        width = max(block.waiting_width(streams) for block in self.config.blocks)
        return self.working_dtype.itemsize * (width + self.keeps_inputs * self.config.width)
