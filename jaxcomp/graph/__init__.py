"""Jaxprs: finding layers and dependency groups, and running a model narrower or quantized."""
