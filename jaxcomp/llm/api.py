"""The public verbs on language models. The command calls these."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxcomp.graph import hosts
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.trace import Apply
from jaxcomp.llm import answering, evaluation, malloc, progress
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import files, reader, saving
from jaxcomp.llm.io.gguf.checkpoint import open_any
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.job import run
from jaxcomp.llm.memory import limits, planner
from jaxcomp.llm.memory.plan import Plan
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.options import (
    CommonOptions,
    EvaluateOptions,
    GenerateOptions,
    JobOptions,
    Model,
    PlanOptions,
    Text,
)
from jaxcomp.llm.results import Evaluation, Report
from jaxcomp.llm.settings import Job
from jaxcomp.ptq.options import takes
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.spelling import option


@takes(JobOptions)
def quantize(model: Model, out: str | os.PathLike[str], **options: Any) -> Report:
    """Quantizes a model, one block at a time, into a folder that transformers loads, or a GGUF.

    After an interruption, the same call goes on from the last finished block. For several hosts,
    call `jax.distributed.initialize` and then this on each.

    >>> report = jaxcomp.llm.quantize(
    ...     "HuggingFaceTB/SmolLM2-135M-Instruct", "small", calibration=texts, group_size=64
    ... )
    >>> print(report.quality.kl)

    `calibration` is a file, or any iterable of strings, chats, records or token arrays, such as a
    `datasets.Dataset`. Only as much of it is read as is needed.

    Args:
      model: a folder, or a name on the Hugging Face Hub.
      out: the folder to create. An unchanged result of jaxcomp's there is replaced.
      **options: those of the command.

    Returns:
      The report, which also lies in `out`.
    """
    given = JobOptions(**options)
    Recipe.of(given)  # Refuses a bad recipe before any download.
    malloc.use_one_arena()
    if given.hosts not in (1, jax.process_count()):
        raise ValueError(
            f"{option('hosts')} is {given.hosts}, but JAX counts {jax.process_count()}. First call "
            "jax.distributed.initialize on each."
        )
    with _running(given, hint=option("memory_limit")) as track:
        content = hosts.as_on_first(run.quantize(model, out, given, track))
    return Report(files.local(out), content)


@takes(PlanOptions)
def plan(model: Model, **options: Any) -> Plan:
    """Returns the memory, disk and time that `quantize` would need, from config.json alone.

    It takes every option of `quantize`, and does not read `calibration`.

    >>> plan = jaxcomp.llm.plan("Qwen/Qwen3-32B", platform="gpu", devices=8)
    >>> print(plan)

    Args:
      model: a name on the Hugging Face Hub, a folder, or the config.json in it.
      **options: those of the command.
    """
    given = PlanOptions(**options)
    Recipe.of(given)  # Refuses a bad recipe before any download.
    malloc.use_one_arena()  # Planning may start the threads that `quantize` then uses.
    machine = limits.describe(given.platform, given.memory_limit, given.host_memory_limit)
    if given.devices is None and given.platform is None and machine.platform != "cpu":
        given = dataclasses.replace(given, devices=given.hosts * jax.local_device_count())
    path = files.local(model)
    with _running(given, hint=option("memory_limit")):
        checkpoint = Checkpoint(
            path.parent if path.name == "config.json" else model, given.revision
        )
        return planner.make(Job.from_options(checkpoint, given, machine))


@takes(EvaluateOptions)
def evaluate(models: Model | Iterable[Model], text: Text, **options: Any) -> Evaluation:
    """Scores float or quantized models on the same tokens, in float32 and one block at a time.

    The reference runs once, however many models there are. `revision` is that of each model that
    comes from the Hub, the reference included.

    >>> result = jaxcomp.llm.evaluate(["gptq", "rtn"], "article.txt", reference="float")
    >>> print(min(result.scores, key=lambda score: score.kl).model)

    Args:
      models: a folder, a GGUF file, a name on the Hugging Face Hub or a `Report`, or a list.
      text: a file, or an iterable of strings, chats, records or token arrays.
      **options: those of the command.
    """
    given = EvaluateOptions(**options)
    listed = [models] if isinstance(models, str | os.PathLike) else list(models)
    with _running(given, hint=f"{option('length')} or {option('windows')}") as track:
        return evaluation.evaluate(listed, text, given, track)


@takes(GenerateOptions)
def generate(model: Model, prompt: str | Sequence[Mapping[str, Any]], **options: Any) -> str:
    """Returns a model's answer to a prompt or, without a chat template, its continuation.

    >>> print(jaxcomp.llm.generate("small", "What is the capital of France?", max_tokens=24))

    Args:
      model: a folder, a GGUF file, a name on the Hugging Face Hub, or a `Report`.
      prompt: what the user says, or a list of messages with `role` and `content`.
      **options: those of the command.
    """
    given = GenerateOptions(**options)
    with _running(given, hint=option("max_tokens")):
        return answering.answer(open_any(model, given.revision), prompt, given)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Loaded:
    """The `apply` of a loaded model. It keeps the checkpoint, for `save`."""

    checkpoint: Checkpoint

    def __call__(self, params: Params, tokens: jax.Array) -> jax.Array:
        return decoder.model(self.checkpoint.config, params, tokens)

    def __repr__(self) -> str:
        return f"<the language model {self.checkpoint.source.name}>"


def load(
    model: Model, *, dtype: DTypeLike | None = None, revision: str | None = None
) -> tuple[Apply, Params]:
    """Loads a float, compressed-tensors or GGUF checkpoint as an `(apply, params)` pair.

    >>> apply, params = jaxcomp.llm.load("small")
    >>> logits = jax.jit(apply)(params, jaxcomp.llm.tokenize("small", "Some text")[None])

    Args:
      model: a folder, a GGUF file of jaxcomp's, or a name on the Hugging Face Hub.
      dtype: what to hold float weights in, and so to compute in. By default, as they are stored.
      revision: the branch, tag or commit of a model on the Hub.

    Returns:
      `apply(params, tokens)`, which maps [batch, positions] token ids to float32 logits, and its
      parameters. They are nested by their Hugging Face names, without "model", as in
      `params["layers"][0]["mlp"]["up_proj"]["weight"]`. Quantized weights are `QuantizedArray`s,
      but those of a GGUF are expanded to float32.
    """
    checkpoint = open_any(model, revision)
    apply, params = _Loaded(checkpoint), checkpoint.params()
    if dtype is not None:
        params = reader.cast(params, dtype, but=checkpoint.config.names.exact)
    return Compressed(apply) if checkpoint.is_packed else apply, params


def save(
    out: str | os.PathLike[str], apply: Apply, params: Params, *, format: str | None = None
) -> Path:
    """Writes a loaded model as a Hugging Face folder, with its source's config and tokenizer.

    Float weights give a plain folder, and `QuantizedArray`s a compressed-tensors one or, in GGUF's
    types, one that holds model.gguf. With several processes, all of them must call this.

    >>> apply, params = jaxcomp.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> params = optax.apply_updates(params, updates)
    >>> jaxcomp.llm.save("tuned", apply, params)

    Args:
      out: the folder to create. An unchanged result of jaxcomp's there is replaced.
      apply: the function that `load` returned, or what `jaxcomp.quantize` made of it.
      params: its parameters, which may have been trained since.
      format: "gguf" writes float weights as GGUF too, in the dtype that they have.

    Returns:
      The absolute path of `out`.
    """
    inner = inspect.unwrap(apply)  # It may have been through jax.jit.
    inner = inner.original if isinstance(inner, Compressed) else inner
    if not isinstance(inner := inspect.unwrap(inner), _Loaded):
        raise TypeError(
            "save(out, apply, params) needs the function that jaxcomp.llm.load returned, or one "
            f"that a verb made of it, because that knows the config and tokenizer. It got a "
            f"{type(inner).__name__}. For any other model, use jaxcomp.save."
        )
    return saving.save(inner.checkpoint, params, out, format)


def tokenize(model: Model, text: str, *, revision: str | None = None) -> np.ndarray:
    """Returns the int32 token ids of a text, with no special tokens added.

    >>> tokens = jaxcomp.llm.tokenize("HuggingFaceTB/SmolLM2-135M-Instruct", "Some text")

    Args:
      model: a folder, a GGUF file, or a name on the Hugging Face Hub. Its weights are not read.
      text: any string.
      revision: the branch, tag or commit of a model on the Hub.
    """
    return np.array(Tokenizer(open_any(model, revision)).encode(text), np.int32)


@contextlib.contextmanager
def _running(options: CommonOptions, hint: str) -> Iterator[progress.Track]:
    """Shows messages and progress, and explains a device's failure.

    `hint` names the options that would make the work take less memory.
    """
    with progress.audible(options.quiet):
        try:
            yield progress.silently if options.quiet else progress.visibly
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise OSError(f"The device ran out of memory. Lower {hint}.") from error
            if jax.process_count() == 1:
                raise
            cause = str(error).partition("\n")[0]
            raise OSError(f"A host failed. Run the job again on all of them. {cause}") from error
