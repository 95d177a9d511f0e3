"""What is to be quantized and how, with every default filled in. It takes only config.json."""

import dataclasses
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from jaxcomp.llm import selection
from jaxcomp.llm.io import serving
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.memory.limits import Machine
from jaxcomp.llm.models.dtypes import working_dtype
from jaxcomp.llm.models.spec import Config
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.counts import whole_number
from jaxcomp.ptq.recipe import Recipe

_CHECK_LENGTH = 128


@dataclasses.dataclass(frozen=True)
class Job:
    """One quantization.

    Attributes:
      chosen: the [outputs, inputs] shape of each layer to quantize.
      ignored: the layers that stay float.
      dtype: that of the stored weights.
      has_text: whether a calibration file is given.
      devices: how many there are on all hosts together.
      servable: whether the layers and the default group size were chosen to suit vLLM.
    """

    config: Config
    recipe: Recipe
    machine: Machine
    chosen: Mapping[str, tuple[int, int]]
    ignored: list[str]
    dtype: np.dtype
    has_text: bool
    samples: int
    length: int
    devices: int
    hosts: int
    layer_parallel: bool
    servable: bool

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        recipe: Recipe,
        machine: Machine,
        *,
        has_text: bool,
        samples: int | None = None,
        length: int | None = None,
        ignore: Iterable[str] = (),
        devices: int = 1,
        hosts: int = 1,
        layer_parallel: bool = False,
        servable: bool = True,
    ) -> "Job":
        config, raw = checkpoint.config, checkpoint.raw_config
        if raw.get("quantization_config"):
            name = checkpoint.source.name
            raise ValueError(f"{name} is already quantized. Start from the float model.")
        devices, hosts = whole_number("devices", devices, 1), whole_number("hosts", hosts, 1)
        samples = None if samples is None else whole_number("samples", samples, 1)
        length = None if length is None else whole_number("length", length, 1)
        if devices % hosts:
            raise ValueError(f"{hosts} hosts cannot share {devices} devices evenly.")
        if layer_parallel and hosts > 1:
            raise ValueError("--layer-parallel runs on one host. Leave it out to use several.")
        chosen, ignored = selection.select(config, ignore, servable)
        inputs = {name: n for name, (_, n) in chosen.items()}
        recipe = serving.with_group_size(recipe, config, inputs, servable)

        usual_samples, usual_length = (32, 512) if machine.platform == "cpu" else (512, 2048)
        samples = samples or usual_samples
        if not recipe.needs_data:
            LOG.info("This recipe needs no calibration. Text is used only to measure KL.")
            samples, usual_length = 0, usual_length if has_text else _CHECK_LENGTH
        length = length or min(usual_length, config.context or usual_length)
        config.check_length(length)
        stated = raw.get("dtype") or raw.get("torch_dtype")
        dtype = jnp.dtype(stated if stated in ("bfloat16", "float16") else "float32")
        amounts = has_text, samples, length, devices, hosts, layer_parallel, servable
        return cls(config, recipe, machine, chosen, ignored, dtype, *amounts)

    @property
    def working_dtype(self) -> np.dtype:
        return working_dtype(self.dtype, self.machine.platform)

    @property
    def shards(self) -> int:
        """How many devices share each block."""
        return 1 if self.layer_parallel else self.devices

    def token_bytes(self, held_out: bool) -> int:
        """The most that one token's activations take while they wait for a layer."""
        config, streams = self.config, 2 if held_out or self.recipe.correction else 1
        attention = config.hidden + max(config.hidden, config.heads * config.head_size)
        width = max(streams * attention, config.intermediate + streams * config.hidden)
        return self.working_dtype.itemsize * (width + self.layer_parallel * config.hidden)
