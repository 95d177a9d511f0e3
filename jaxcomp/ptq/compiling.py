"""How the programs of a quantization job are compiled.

On a GPU, XLA by default builds and times many kernels for each product and reduction. That takes
longer than most jobs run, and the winners, and so the order of sums, vary from run to run.
"""

import functools

import jax

# `jax.jit`, with no autotuning and with cuBLAS for products. Only an outermost `jit` takes options,
# so a program that is part of another is called through `inspect.unwrap`.
jit = functools.partial(
    jax.jit, compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
)
