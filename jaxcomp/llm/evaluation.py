"""Scores several models on one text, against one reference."""

import os
from collections.abc import Sequence

import jax

from jaxcomp.llm import scoring
from jaxcomp.llm.data import batching, texts
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import files
from jaxcomp.llm.io.gguf.checkpoint import open_any
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.options import WINDOWS, EvaluateOptions, Model, Text
from jaxcomp.llm.progress import Track
from jaxcomp.llm.results import Evaluation, Score


def evaluate(
    models: Sequence[Model], text: Text, options: EvaluateOptions, track: Track
) -> Evaluation:
    """Runs the reference once, and then each model. Only two are ever in memory."""
    if not models:
        raise ValueError("There is no model to evaluate.")
    texts.file_of(text)  # A wrong name is refused before any download.
    names = [*models] if options.reference is None else [options.reference, *models]
    checkpoints = _open(names, options.revision)
    for checkpoint in checkpoints:
        checkpoint.config.check_length(options.length)
    sequences = _common_tokens(checkpoints, text, options)
    for checkpoint in checkpoints:
        _ = checkpoint.tensors  # Finds a damaged model before the work starts.
    batches = batching.batches(sequences, options.length)

    def score(checkpoint: Checkpoint, reference: scoring.Hidden | None) -> Score:
        found = scoring.score(batches, scoring.run(checkpoint, batches, track), reference)
        return Score(checkpoint.source.name, checkpoint.nbytes, **found._asdict())

    with jax.default_matmul_precision("highest"):
        if options.reference is None:
            return Evaluation(tuple(score(each, None) for each in checkpoints))
        first, *others = checkpoints
        reference = scoring.run(first, batches, track)
        scores = tuple(score(each, reference) for each in others)
    tokens, perplexity = scores[0].tokens, scores[0].reference_perplexity
    assert perplexity is not None
    return Evaluation(scores, Score(first.source.name, first.nbytes, tokens, perplexity))


def _open(names: Sequence[Model], revision: str | None) -> list[Checkpoint]:
    """The revision is that of the models on the Hub. If all are local, it is refused."""
    are_local = [os.path.exists(files.local(name)) for name in names]
    return [
        open_any(name, revision=None if is_local and not all(are_local) else revision)
        for name, is_local in zip(names, are_local, strict=True)
    ]


def _common_tokens(
    checkpoints: Sequence[Checkpoint], text: Text, options: EvaluateOptions
) -> list[list[int]]:
    """Reads the text with the first model's tokenizer. Its ids must mean the same to all."""
    first, *others = checkpoints
    tokenizer, length = Tokenizer(first), options.length
    sequences = texts.read(text, tokenizer, options.windows or WINDOWS, length, options.column)
    texts.require(text, len(sequences), options.windows or 1, length, "windows")
    ids = sorted({token for sequence in sequences for token in sequence})
    for other in others:
        is_alike = other.config.vocabulary == first.config.vocabulary
        if not is_alike or Tokenizer(other).pieces(ids) != tokenizer.pieces(ids):
            raise ValueError(
                f"{other.source.name} and {first.source.name} have different tokens, so they "
                "cannot be compared."
            )
    return sequences
