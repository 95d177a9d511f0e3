"""Compiles the Mosaic GPU kernels at Llama 3 8B's shapes, and checks the chip's limits.

    python -m benchmarks.kernel_resources h100     # in an environment that `.ci/kernels` makes
    python -m benchmarks.kernel_resources b200 --all-tiles

Nothing is run. Shared and tensor memory are Mosaic's count, and registers and spills are ptxas's.
"""

import argparse
import contextlib
import dataclasses
import os
import re
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.absent_devices import GPUS, describe
from pallas_kernels import check
from pallas_kernels.bucket_codes.case import Case as Codes
from pallas_kernels.fake_quant.case import Case as FakeQuant
from pallas_kernels.gptq_block.case import Case as Block
from pallas_kernels.grids import FP4, INT4, INT8
from pallas_kernels.packed_matmul.case import Case as Product

HIDDEN, MLP = 4096, 14336
CASES = [
    Product(1, HIDDEN, MLP, INT4, 128),
    Product(1, MLP, HIDDEN, INT4, 128, zero_dtype="int8"),
    Product(1, HIDDEN, MLP, INT8, HIDDEN),
    Product(1, HIDDEN, MLP, FP4, 16, scale_dtype="float32"),
    Product(512, HIDDEN, MLP, INT4, 128),
    Product(2, HIDDEN, MLP, INT4, 128, experts=8),
    Block(64, MLP, INT4),
    FakeQuant((MLP, HIDDEN), "float32", "channel", is_full=True),
    FakeQuant((MLP, HIDDEN // 128, 128), "float32", "row", (-8, 7), is_full=True),
    FakeQuant((8192, HIDDEN), "bfloat16", "tensor"),
    Codes("encode", HIDDEN * MLP // 128, 4),
    Codes("decode", HIDDEN * MLP // 128, 4),
]
MOST_REGISTERS, TENSOR_COLUMNS = 255, 512


class Zeros:
    """Stands in for a NumPy generator, where only shapes are wanted."""

    def random(self, size, dtype=np.float32):
        return jnp.zeros(size, dtype)

    def integers(self, low, high=None, size=(), dtype=np.int32):
        return jnp.zeros(size, dtype)

    def permutation(self, size):
        return jnp.zeros(size, np.int32)

    standard_normal = random


def operand_shapes(case):
    return jax.eval_shape(lambda: case.operands(Zeros()))


def program(case, kernel):
    def run(reference, *operands, **options):
        return kernel.in_place_of(reference, **options)(*operands)

    return lambda *operands: case.call(run, *operands)


@contextlib.contextmanager
def captured():
    """Yields a file that gets all that is printed, by ptxas too."""
    saved = [os.dup(stream) for stream in (1, 2)]
    with tempfile.TemporaryFile("w+") as file:
        sys.stdout.flush()
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        try:
            yield file
        finally:
            sys.stdout.flush()
            for stream, before in zip((1, 2), saved, strict=True):
                os.dup2(before, stream)


def resources(case, kernel, mesh):
    """The most that any of its passes takes of each, and the bytes that it moves and keeps."""
    whole = jax.NamedSharding(mesh, jax.P())
    operands = jax.tree.map(lambda x: x.update(sharding=whole), operand_shapes(case))
    with captured() as file, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(program(case, kernel)).trace(*operands)
        compiled = traced.lower(lowering_platforms=("cuda",)).compile()
        sys.stdout.flush()
        file.seek(0)
        log = file.read()
    if "ptxas" not in log:  # These tile sizes make the same kernel as earlier ones.
        return None
    patterns = r"smem_scratch_bytes=(\d+)", r"tmem_scratch_cols=(\d+)", r"Used (\d+) registers"
    found = [max(map(int, re.findall(x, log))) for x in (*patterns, r"(\d+) bytes spill stores")]
    moved = case.bytes_moved(operands, compiled.out_info)
    return *found, moved, compiled.memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["h100", "b200"])
    parser.add_argument("--all-tiles", action="store_true", help="also those that tuning tries")
    args = parser.parse_args()
    os.environ.update(MOSAIC_GPU_DUMP_RESOURCES="1", MOSAIC_GPU_DUMP_PTXAS="1")
    (device,) = describe(args.target, 1)
    mesh, fits = jax.sharding.Mesh(np.array([device]), ("x",)), True
    print(
        "| Kernel | Operands | Shared, KiB | Tensor columns | Registers | Spills | MB | Temporary |"
    )
    print("|---" * 8 + "|")
    for case in CASES:
        kernel = check.on_device(case, device)
        for tiles in (kernel.tiles, *kernel.other_tiles * args.all_tiles):
            own = dataclasses.replace(kernel, tiles=tiles)
            if (found := resources(case, own, mesh)) is None and own != kernel:
                continue
            shared, columns, registers, spills, moved, kept = found
            sizes = f"{shared / 1024:.0f}", columns, registers, spills, f"{moved / 1e6:.1f}"
            print(
                "|",
                " | ".join(map(str, (case.variant, case.size, *sizes, f"{kept / 1e6:.1f}"))),
                "|",
            )
            fits &= shared <= GPUS[args.target][2] and columns <= TENSOR_COLUMNS
            fits &= registers <= MOST_REGISTERS and not (spills and own == kernel)
    sys.exit(0 if fits else "A kernel exceeds a limit, or spills with its default tile sizes.")


if __name__ == "__main__":
    main()
