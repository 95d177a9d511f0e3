"""Keeps XLA on a CPU from fusing a function with its neighbours.

It compiles each distinct kernel apart, which is most of a deep model's compile time. A function
that stays apart has the same kernels wherever it is called on the same shapes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def apart(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Returns `function` as a call that is not inlined. JAX 0.10 would fuse across a barrier."""

    @jax.jit(**jit_options)
    @functools.wraps(function)
    def body(*arguments: Any) -> Any:
        with set_xla_metadata(inlineable="true"):  # The calls that it makes would inherit "false".
            return function(*arguments)

    def call(*arguments: Any) -> Any:
        with set_xla_metadata(inlineable="false"):
            return body(*arguments)

    return call
