"""Quantizes, scores, runs and saves language models in Hugging Face's layout."""

import lazy_loader

# __init__.pyi lists the names. They load on first use, so the command's options need no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
