"""Llama, Mistral, Qwen2 and Qwen3 checkpoints, float or quantized."""

from jaxcomp.llm.checkpoint import load

__all__ = ["load"]
