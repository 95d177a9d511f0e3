"""Llama, Mistral, Qwen2 and Qwen3 checkpoints, float or quantized."""

from jaxcomp.llm.data.tokenizer import tokenize
from jaxcomp.llm.io.reader import load

__all__ = ["load", "tokenize"]
