"""The public verbs on language models. The command calls these."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxcomp.graph import hosts, paths
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.pruning.groups import Groups
from jaxcomp.graph.trace import Apply
from jaxcomp.llm import answering, dropping, evaluation, malloc, pairs, progress, shaping
from jaxcomp.llm.compression import Compression
from jaxcomp.llm.data import batching, own_text
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import files, reader, saving
from jaxcomp.llm.io.gguf.checkpoint import open_any
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.job import run
from jaxcomp.llm.memory import limits, planner, training
from jaxcomp.llm.memory.plan import Plan
from jaxcomp.llm.models import resizing
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.models.generation import Sampler
from jaxcomp.llm.options import (
    CommonOptions,
    CompressOptions,
    EvaluateOptions,
    GenerateOptions,
    JobOptions,
    Model,
    PlanOptions,
    Text,
)
from jaxcomp.llm.results import Evaluation, Report
from jaxcomp.llm.settings import Job
from jaxcomp.numerics.counts import whole_number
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
    >>> kl = report.quality.kl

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
    return _written(run.quantize, model, out, given)


@takes(CompressOptions)
def compress(model: Model, out: str | os.PathLike[str], **options: Any) -> Report:
    """Prunes, quantizes and retrains a model, into a folder that transformers loads, or a GGUF.

    The float model is the teacher. After an interruption, the same call goes on from the last
    checkpoint. For several hosts, call `jax.distributed.initialize` and then this on each, with
    `out` on a disk that they share.

    >>> report = jaxcomp.llm.compress(
    ...     "HuggingFaceTB/SmolLM2-135M-Instruct", "small", data=texts, keep=0.75, steps=20
    ... )

    Args:
      model: a folder, or a name on the Hugging Face Hub.
      out: the folder to create. An unchanged result of jaxcomp's there is replaced.
      **options: those of the command.

    Returns:
      The report, which also lies in `out`.
    """
    from jaxcomp.llm.training import run as compressing  # No other verb needs optax or Orbax.

    given = CompressOptions(**options)
    Recipe.of(given)
    return _written(compressing.compress, model, out, given)


def _written(job: Any, model: Model, out: str | os.PathLike[str], given: JobOptions) -> Report:
    malloc.use_one_arena()
    if given.hosts not in (1, jax.process_count()):
        raise ValueError(
            f"{option('hosts')} is {given.hosts}, but JAX counts {jax.process_count()}. First call "
            "jax.distributed.initialize on each."
        )
    with _running(given, hint=option("memory_limit")) as track:
        content = hosts.as_on_first(job(model, out, given, track))
    return Report(files.local(out), content)


@takes(PlanOptions)
def plan(model: Model, **options: Any) -> Plan:
    """Returns the memory, disk and time that `quantize` would need, from config.json alone.

    It takes every option of `quantize`, and reads no text. With `keep`, `steps` or any other option
    that only `compress` has, the plan is of that.

    >>> plan = jaxcomp.llm.plan("Qwen/Qwen3-32B", platform="gpu", devices=8)
    >>> text = str(plan)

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
        if (compressing := given.compressing()) is not None:
            return training.make(Compression.from_options(checkpoint, compressing, machine))
        return planner.make(Job.from_options(checkpoint, given, machine))


@takes(EvaluateOptions)
def evaluate(models: Model | Iterable[Model], text: Text, **options: Any) -> Evaluation:
    """Scores float or quantized models on the same tokens, in float32 and one block at a time.

    The reference runs once, however many models there are. `revision` is that of each model that
    comes from the Hub, the reference included.

    >>> result = jaxcomp.llm.evaluate(["gptq", "rtn"], "article.txt", reference="float")
    >>> best = min(result.scores, key=lambda score: score.kl).model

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

    >>> answer = jaxcomp.llm.generate("small", "What is the capital of France?", max_tokens=24)

    Args:
      model: a folder, a GGUF file, a name on the Hugging Face Hub, or a `Report`.
      prompt: what the user says, or a list of messages with `role` and `content`.
      **options: those of the command.
    """
    given = GenerateOptions(**options)
    with _running(given, hint=option("max_tokens")):
        return answering.answer(open_any(model, given.revision), prompt, given)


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
    apply, params = pairs.Loaded(checkpoint), checkpoint.params()
    if dtype is not None:
        params = reader.cast(params, dtype, but=checkpoint.config.names.exact)
    return Compressed(apply) if checkpoint.is_packed else apply, params


def find_groups(apply: Apply, params: Params, *, prune: str | Iterable[str] = "mlp") -> Groups:
    """Finds the groups for `geta` and `prune` with which the result fits a config.json.

    All blocks end equally wide, and each chooses its own channels. For a scheme with groups of
    inputs, give the optimizer their size as `multiple_of`.

    >>> groups = jaxcomp.llm.find_groups(apply, params, prune=["mlp", "heads"])
    >>> tx = jaxcomp.prune(jaxcomp.adafactor(1e-3), groups, steps=300, macs=0.8, multiple_of=64)

    Args:
      apply: the function that `load` returned, or what a verb made of it.
      params: its parameters.
      prune: any of "mlp" for the MLPs' width, "heads" for key-value heads with their queries, and
        "residual" for the width of the residual stream.
    """
    model, checkpoint = pairs.opened("find_groups", apply)
    stops = resizing.stops(checkpoint.raw_config, [prune] if isinstance(prune, str) else [*prune])
    return shaping.find_groups(checkpoint.raw_config, model, params, stops)


def drop(
    apply: Apply, params: Params, tokens: ArrayLike, *, blocks: int = 0, experts: int = 0
) -> tuple[Apply, Params]:
    """Removes the blocks and experts of least measured effect. Retrain the result.

    Blocks go one at a time, by the KL divergence of the model without them. Each block loses the
    experts that add least to the tokens which they get.

    >>> apply, params = jaxcomp.llm.drop(apply, params, tokens, blocks=1)

    Args:
      apply: the function that `load` returned, or what `shrink` made of it.
      params: its float parameters.
      tokens: [rows, positions] ids of typical text, without padding.
      blocks: how many blocks go.
      experts: how many of each block's experts go.

    Returns:
      A smaller model, as `load` would return it.
    """
    checkpoint, params = pairs.plain("drop", apply, params)
    if paths.packed(params):
        raise ValueError("drop takes a float model. Quantize it afterwards.")
    ids, spec = np.asarray(tokens), checkpoint.config
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not len(ids) or ids.shape[1] < 2:
        raise ValueError(f"tokens are [rows, positions] integers, not {ids.dtype}{[*ids.shape]}.")
    if not 0 <= ids.min() <= ids.max() < spec.vocabulary:
        raise ValueError(f"tokens must be from 0 to {spec.vocabulary - 1}.")
    counts = {n: whole_number(n, x, 0) for n, x in (("blocks", blocks), ("experts", experts)) if x}
    sizes = {}
    for name, stops in resizing.stops(checkpoint.raw_config, counts).items():
        if (size := stops[0] - counts[name]) not in stops:
            raise ValueError(f"At most {stops[0] - stops[-1]} {name} can go, not {counts[name]}.")
        sizes[name] = size
    ends, read = {k: v for k, v in params.items() if k != "layers"}, params["layers"].__getitem__
    batches = batching.batches(ids.tolist(), ids.shape[1])
    kept = dropping.choose(checkpoint, ends, read, batches, sizes, progress.silently)
    layers = [*map(kept.reader(checkpoint, read), range(len(kept.blocks)))]
    return pairs.Loaded(kept.model(checkpoint)), ends | {"layers": layers}


def save(
    out: str | os.PathLike[str],
    apply: Apply,
    params: Params,
    *,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> Path:
    """Writes a loaded model as a Hugging Face folder, with its source's config and tokenizer.

    Float weights give a plain folder. Quantized ones give a compressed-tensors one or, in GGUF's
    types, one that holds model.gguf. Their codes are those that were trained. A shrunk model gets
    the config of its shape. With several processes, all of them must call this.

    >>> apply, params = jaxcomp.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> params = optax.apply_updates(params, updates)
    >>> folder = jaxcomp.llm.save("tuned", apply, params)

    Args:
      out: the folder to create. An unchanged result of jaxcomp's there is replaced.
      apply: the function that `load` returned, or what jaxcomp's verbs made of it.
      params: its parameters, which may have been trained since.
      format: "gguf" writes float weights as GGUF too, and trained integers as q4_0, q5_0 or q8_0.
      dtype: what float weights and scales are rounded to. By default, they stay as they are.

    Returns:
      The absolute path of `out`.
    """
    checkpoint, params = pairs.plain("save", apply, params, format == "gguf")
    if dtype is not None:
        params = pairs.in_dtype(checkpoint, params, dtype)
    return saving.save(checkpoint, params, out, format)


def sample(
    model: Model, rows: int, length: int, *, seed: int = 0, revision: str | None = None
) -> np.ndarray:
    """Has a model write text to retrain it on, as `compress` does when it is given none.

    >>> tokens = jaxcomp.llm.sample("HuggingFaceTB/SmolLM2-135M-Instruct", 4, 16)

    Args:
      model: a folder, a GGUF file, or a name on the Hugging Face Hub.
      rows: how many rows to write.
      length: the tokens in each. A row of over 128 holds several texts, end to end.
      seed: decides the text.
      revision: the branch, tag or commit of a model on the Hub.

    Returns:
      [rows, length] int32 token ids.
    """
    rows, length = whole_number("rows", rows, 1), whole_number("length", length, 2)
    checkpoint = open_any(model, revision)
    if (first := Tokenizer(checkpoint).first) is None:
        raise ValueError(f"{checkpoint.source.name} names no token that starts a text.")
    sampler = Sampler(checkpoint.config, checkpoint.lazy_params())
    texts = own_text.write(sampler, first, rows, length, own_text.WIDEST, seed, range)
    return np.concatenate(texts, dtype=np.int32).reshape(rows, length)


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
