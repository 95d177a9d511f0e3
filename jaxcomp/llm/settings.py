"""What is to be quantized and how, with every default filled in. It takes only config.json."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcomp.llm import selection
from jaxcomp.llm.data import batching
from jaxcomp.llm.io import serving, writer
from jaxcomp.llm.io.reader import Checkpoint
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


class Machine(NamedTuple):
    """Limits in bytes, for each device and each process. On a CPU, the host's covers both.

    `is_present` is false for a platform that was only named, on which nothing may be run.
    """

    platform: str
    device_limit: int | None
    host_limit: int | None
    is_present: bool = False


@dataclasses.dataclass(frozen=True)
class Job:
    """One quantization.

    Attributes:
      chosen: the layers to quantize.
      ignored: the layers that stay float.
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
    chosen: Mapping[str, Dense]
    ignored: list[str]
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
        chosen, ignored = selection.select(spec, options.ignore, servable)
        inputs = {name: layer.inputs for name, layer in chosen.items()}
        recipe = serving.with_group_size(recipe, spec, inputs, servable)

        has_text = options.calibration is not None
        samples, length = _ON_A_CPU if machine.platform == "cpu" else _ON_AN_ACCELERATOR
        samples = options.samples or samples
        if not recipe.needs_data:
            LOG.info("This recipe needs no calibration. Text is used only to measure KL.")
            if not servable:
                samples, length = 0, length if has_text else _FIRST_RELEASE_LENGTH
        length = options.length or min(length, spec.context or length)
        spec.check_length(length)
        keys = itertools.product((raw, text_config(raw)), ("dtype", "torch_dtype"))
        stated = next((config[key] for config, key in keys if config.get(key)), None)
        job = cls(
            config=spec,
            recipe=recipe,
            machine=machine,
            chosen=chosen,
            ignored=ignored,
            dtype=jnp.dtype(stated if stated in ("bfloat16", "float16") else "float32"),
            has_text=has_text,
            samples=samples if recipe.needs_data else 0,
            reserved=samples,
            length=length,
            devices=devices,
            hosts=hosts,
            layer_parallel=options.layer_parallel,
            servable=servable,
        )
        writer.choose(job.formats).check(spec, job.formats)
        serving.warn_of_experts(spec, job.formats)
        return job

    @functools.cached_property
    def formats(self) -> dict[str, Format]:
        """The format of each layer to quantize."""
        return {name: self.recipe.format_of(name, x.inputs) for name, x in self.chosen.items()}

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
        the order of sums, and so the result's bytes, must not depend on it.
        """
        if (platform := self.machine.platform) == "cpu":
            return batching.TOKENS
        size = self.working_dtype.itemsize
        each = max(
            block.forward_bytes(self.length, size, platform, self.shards)
            for block in self.config.blocks
        )
        return min(max(_FORWARD_BYTES // each, batching.TOKENS), _MOST_BATCH_TOKENS)

    @property
    def openings(self) -> int:
        """The most sequences of one token that are calibrated on beside the text.

        Attention rests on the huge activations of the first position. Where experts make those, a
        small error can route a first token past them, and the text has only one for each sequence.
        """
        if self.recipe.method != "gptq" or not any(each.experts for each in self.config.blocks):
            return 0
        return min(self.samples * self.length // 4, _MOST_OPENINGS)

    def correction_share(self, tokens: int) -> float:
        """The share of this many calibration tokens that the float model also runs on."""
        if not self.recipe.correction or not tokens:
            return 0.0
        least = _CORRECTED_PER_INPUT * max(layer.inputs for layer in self.chosen.values())
        return min(max(_LEAST_CORRECTED_SHARE, least / tokens), 1.0)

    def token_bytes(self, streams: int) -> int:
        """The most that one token's activations take while they wait, in this many models."""
        width = max(block.waiting_width(streams) for block in self.config.blocks)
        return self.working_dtype.itemsize * (width + self.layer_parallel * self.config.width)
