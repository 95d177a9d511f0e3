"""Compiles every kernel to machine code for one accelerator, without the device.

`.ci/kernels` runs this once per target, in an environment that has that target's compiler. Most
cases leave the choice of back end automatic, and each looks for the kernels in the result.
"""

import argparse
import functools
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.absent_devices import GPUS, describe
from benchmarks.kernel_resources import operand_shapes, program
from pallas_kernels import cases as checks
from pallas_kernels import check
from pallas_kernels.bucket_codes import decode, encode
from pallas_kernels.fake_quant import fake_quant, lsq
from pallas_kernels.gptq_block import gptq_block
from pallas_kernels.grids import FP8, INT4, INT8, IQ4
from pallas_kernels.packed_matmul import packed_matmul


def scanned(x, *scalars):
    step = jax.checkpoint(lambda carry, row: (carry, fake_quant(row, *scalars)))
    return jax.lax.scan(step, None, x)[1]


def mapped(x, *scalars):
    in_specs = (P("x"), *[P()] * len(scalars))
    return jax.shard_map(fake_quant, in_specs=in_specs, out_specs=P("x"))(x, *scalars)


def fake_quant_cases(devices, platform):
    """Yields a name, a function, a mesh, the shape and dtype of x, and the scalars' shapes."""
    one = Mesh(np.array(devices[:1]), ("x",))
    for dtype in ("float32", "bfloat16"):
        for count, kind in ((2, "linear"), (3, "non-linear")):
            # Triton's linear kernels are not the default.
            op = functools.partial(fake_quant, implementation=platform if count == 2 else None)
            yield f"{kind} per tensor", op, one, (2048, 4096), dtype, [()] * count
            yield f"{kind} per channel", op, one, (301, 1100), dtype, [(1100,)] * count
        for shape in ((), (7,), (3, 3, 5, 10), (5000, 3)):
            yield "odd shape", fake_quant, one, shape, dtype, [shape[-1:]] * 3
    yield "vmap", jax.vmap(fake_quant), one, (3, 33, 130), "float32", [(3,)] * 3
    yield "scan and remat", scanned, one, (3, 33, 130), "bfloat16", [()] * 3
    with jax.enable_x64(True):  # The case is compiled while this generator waits here.
        yield "x64 mode", fake_quant, one, (301, 1100), "float32", [()] * 3
    automatic = Mesh(np.array(devices), ("x",))
    yield "shard_map", mapped, automatic, (1024, 384), "float32", [()] * 3
    explicit = Mesh(np.array(devices), ("x",), axis_types=(AxisType.Explicit,))
    yield "explicit axes", fake_quant, explicit, (1024, 384), "float32", [(384,)] * 3


def both_passes(function, x, cotangent, *scalars):
    out, pullback = jax.vjp(function, x, *scalars)
    return out, pullback(cotangent)


def round_trip(values, levels):
    return decode(*encode(values, levels, jax.random.key(0)), levels)


def array(mesh, shape, dtype="float32", *spec):
    sharding = NamedSharding(mesh, P(*spec) if mesh.size > 1 else P())
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def cases(devices, target):
    """Yields a name, the kernels to expect, a function and its arguments, for such a device."""
    kernels = "fake_quant_forward", "fake_quant_backward"
    for name, function, mesh, shape, dtype, scalars in fake_quant_cases(devices, target.platform):
        x = array(mesh, shape, dtype, "x")
        arguments = [x, x, *(array(mesh, each) for each in scalars)]
        yield name, kernels, functools.partial(both_passes, function), arguments

    one = Mesh(np.array(devices[:1]), ("x",))
    explicit = Mesh(np.array(devices), ("x",), axis_types=(AxisType.Explicit,))
    for mesh, shape, dtype, scalars, ends in [
        (one, (2048, 4096), "bfloat16", [()] * 2, (0, 15)),
        (one, (3, 3, 5, 10), "float32", [(10,)], (-2, 1)),
        (explicit, (1024, 384), "float32", [()] * 2, (0, 3)),
    ]:
        x, function = array(mesh, shape, dtype, "x"), functools.partial(lsq, ends=ends)
        arguments, names = (
            [x, x, *(array(mesh, each) for each in scalars)],
            ["lsq_forward", "lsq_backward"],
        )
        yield f"codes {ends}", names, functools.partial(both_passes, function), arguments

    for mesh, columns, outputs, grid in [
        (one, 64, 4096, INT4),
        (one, 128, 300, FP8),
        (one, 64, 300, IQ4),
        (one, 27, 5, INT8),
        (explicit, 64, 1024, INT4),
    ]:
        tile = array(mesh, (columns, outputs), "float32", None, "x")
        arguments = [tile, tile, array(mesh, (columns, columns)), tile, tile]
        yield str(grid), ["gptq_block"], functools.partial(gptq_block, grid=grid), arguments

    # A GPU chooses this kernel only for a few tokens and a large weight, as in the first case.
    forced = {"implementation": "gpu"} if target.platform == "gpu" else {}
    for mesh, shape, dtype, outputs, groups, grid, asymmetric in [
        (one, (1, 8192), "bfloat16", 28672, 64, INT4, False),
        (one, (2048, 4096), "bfloat16", 4096, 32, INT4, True),
        (one, (300, 576), "float32", 1536, 9, INT4, False),
        (one, (3, 1536), "float32", 70, 1, INT8, False),
        (one, (2, 33, 960), "bfloat16", 320, 15, INT8, True),
        (explicit, (64, 1024), "bfloat16", 2048, 8, INT4, False),
    ]:
        words = array(mesh, (outputs, shape[-1] * grid.bits // 32), "uint32", "x")
        per_group = [array(mesh, (outputs, groups), each, "x") for each in (dtype, "int8")]
        arguments = [array(mesh, shape, dtype), words, *per_group[: 1 + asymmetric]]
        function = functools.partial(packed_matmul, grid=grid, **({} if shape[0] == 1 else forced))
        yield str(grid), ["packed_matmul"], function, arguments

    automatic = Mesh(np.array(devices), ("x",))
    on_each = jax.shard_map(round_trip, in_specs=(P("x"), P()), out_specs=P("x"))
    for function, mesh, buckets, bits in [
        (round_trip, one, 8192, 4),
        (round_trip, one, 3, 2),
        (round_trip, one, 1001, 8),
        (on_each, automatic, 2400, 5),
    ]:
        arguments = [array(mesh, (buckets, 128), "float32", "x"), array(mesh, (2 ** (bits - 1),))]
        yield f"{bits} bits", ["bucket_encode", "bucket_decode"], function, arguments

    def stacked(op, *shapes):
        arguments = [array(one, (2, 3, *shape), dtype) for shape, dtype in shapes]
        return jax.vmap(jax.vmap(op)), arguments

    tile, square = ((16, 300), "float32"), ((16, 16), "float32")
    block = stacked(functools.partial(gptq_block, grid=INT4), tile, tile, square, tile, tile)
    operands = ((5, 256), "bfloat16"), ((70, 32), "uint32"), ((70, 2), "bfloat16")
    product = stacked(functools.partial(packed_matmul, grid=INT4, **forced), *operands)
    codes = round_trip, [array(one, (33, 128)), array(one, (8,))]
    with jax.enable_x64(True):
        yield "vmap in x64 mode", ["gptq_block"], *block
        yield "vmap in x64 mode", ["packed_matmul"], *product
        yield "x64 mode", ["bucket_encode", "bucket_decode"], *codes

    # What `jaxcomp kernels` runs on hardware, and the trial before a kernel's first use.
    for case in (*checks.WORKING, *checks.AWKWARD, *(each.small() for each in checks.WORKING)):
        if kernel := check.on_device(case, target):
            arguments = jax.tree.map(lambda x: array(one, x.shape, x.dtype), operand_shapes(case))
            name = case.variant.replace("_codes, ", "_").replace("expert", "packed").split(",")[0]
            names = ["lsq" if "LSQ" in case.variant else name]
            yield f"{case.variant}, {case.size}", names, program(case, kernel), arguments


def compile_for_its_mesh(function, arguments):
    mesh = arguments[0].sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        platform = "tpu" if mesh.devices.flat[0].platform == "tpu" else "cuda"
        if platform == "tpu":
            # With no TPU to ask, JAX may write a newer Mosaic than libtpu reads. Exports do not.
            function = jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments).call
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).compile()


def faults(compiled, kernels, arguments):
    text = compiled.as_text()
    calls = re.findall(
        r'.*custom_call_target="(?:tpu_custom_call|[^"]*(?:triton|mosaic_gpu)[^"]*)".*', text
    )
    for kernel in kernels:
        if not any(kernel in call for call in calls):
            yield f"the program does not call {kernel}"
    for unwanted in ("all-gather", "conditional("):
        if unwanted in text:
            yield f"the program contains {unwanted!r}"
    if "packed_matmul" in kernels and arguments[0].shape == (1, 8192):
        temporaries = compiled.memory_analysis().temp_size_in_bytes
        if temporaries > arguments[1].size:
            yield f"its {temporaries} bytes of temporaries exceed a quarter of the packed weight"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[*GPUS, "v5e"])
    target = parser.parse_args().target
    devices = describe(target, 4)
    for name, kernels, function, arguments in cases(devices, devices[0]):
        first = f"{arguments[0].dtype}{list(arguments[0].shape)}"
        print(f"{target}, JAX {jax.__version__}: {kernels[0]}, {name}, {first}", flush=True)
        if found := list(faults(compile_for_its_mesh(function, arguments), kernels, arguments)):
            sys.exit(f"FAILED: {'; '.join(found)}")
    print(f"{target}: all kernels compiled")


if __name__ == "__main__":
    main()
