"""The figures in a plan that shapes do not give. The engine's own are in `ptq.footprint`."""

from typing import NamedTuple

import jax

# The MB that Python, JAX and its compiler take on a CPU, for plain rounding, rounding with
# statistics, and GPTQ. Each is the highest figure of `benchmarks.large_models runtime`.
CPU_RUNTIME_MB = (342, 381, 479) if jax.__version_info__ < (0, 11) else (312, 336, 395)
# The same for `compress`.
CPU_TRAINING_MB = 800
# An allowance for an accelerator's libraries, which was enough beside an H100.
ACCELERATOR_RUNTIME_MB = 6000
# Activations fill only this share of a limit, since the other terms may be slightly low.
FILL = 0.95

STARTUP_SECONDS = 4.0
# For each distinct block, by the recipes of CPU_RUNTIME_MB, and for each loop that writes text.
COMPILE_SECONDS = 4.0, 8.0, 12.0
TEXT_COMPILE_SECONDS, TRAINING_COMPILE_SECONDS = 4.0, 30.0
# Reading or writing a file, with its checksums.
DISK_BYTES_PER_SECOND = 300e6


class Speed(NamedTuple):
    """How fast one device is.

    Attributes:
      name: the device that `flops` is for.
      flops: of a large product in the activations' dtype, unless this machine's is timed.
      forward: the share of that rate which a block and its statistics reach.
      solver: the share which float32 factoring and solving reach.
      rounding: the FLOPs that take as long as one elementwise pass over one weight.
      reading: the FLOPs that take as long as reading one byte of memory.
    """

    name: str
    flops: float
    forward: float
    solver: float
    rounding: float
    reading: float


SPEEDS = {
    "cpu": Speed("four-core CPU", 200e9, forward=0.8, solver=0.4, rounding=150, reading=10),
    "gpu": Speed("H100", 600e12, forward=0.6, solver=0.02, rounding=5000, reading=250),
    "tpu": Speed("v5e chip", 150e12, forward=0.6, solver=0.04, rounding=5000, reading=250),
}
# The elementwise passes over each weight that take as long as a step of tuning or training adds.
TUNING_PASSES = 8
# The weights of the embedding or the head that are solved at once.
TABLE_WEIGHTS = 2**22
