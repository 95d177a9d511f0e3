"""Compiles every stage of quantizing a large block for devices that are absent. Nothing is run.

    python -m benchmarks.compile_70b h100      # in an environment that `.ci/kernels` makes
    python -m benchmarks.compile_70b h100 --model qwen3-235b --devices 8
    python -m benchmarks.compile_70b v5e       # and with libtpu started as it is there

The real engine walks through one block, but `jax.jit` compiles each call and returns arrays that
have only a shape. A stage's peak is all such arrays that are alive, plus the compiler's count of
its outputs and temporaries. Activations come from the host, so their number changes no stage.
"""

import argparse
import functools
import math
import re
import sys
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import absent_devices

JIT = jax.jit
ALIVE: "weakref.WeakSet[Phantom]" = weakref.WeakSet()
STAGES: dict[Any, dict[str, Any]] = {}


class Phantom:
    """An array that has no values."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, sharding: Any) -> None:
        self.shape, self.dtype, self.sharding = shape, np.dtype(dtype), sharding
        self.nbytes = math.prod(sharding.shard_shape(shape)) * self.dtype.itemsize
        ALIVE.add(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.full(self.shape, 2**20, self.dtype)  # Tokens enough, and finite peaks.

    def __float__(self) -> float:
        return 1.0

    def __bool__(self) -> bool:
        return True


def described(tree: Any) -> Any:
    def one(x: Any) -> Any:
        if isinstance(x, Phantom):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        return x

    return jax.tree.map(one, tree)


def compiling_jit(function: Any = None, **options: Any) -> Any:
    if function is None:
        return functools.partial(compiling_jit, **options)
    jitted, inner = JIT(function, **options), getattr(function, "func", function)
    if not inner.__module__.startswith("jaxcomp.ptq"):
        return jitted

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        key = id(jitted), repr(described(args))
        if key not in STAGES:
            start, device = time.monotonic(), jax.sharding.get_mesh().devices.flat[0]
            print("Compiling", inner.__name__, file=sys.stderr, flush=True)
            platform = {"gpu": "cuda"}.get(device.platform, device.platform)
            lowered = jitted.trace(*described(args)).lower(lowering_platforms=(platform,))
            STAGES[key] = {"compiled": lowered.compile(), "name": inner.__name__, "peak": 0}
            STAGES[key]["seconds"] = time.monotonic() - start
        stage = STAGES[key]
        compiled, alive = stage["compiled"], sum(array.nbytes for array in ALIVE)
        memory = compiled.memory_analysis()
        made = memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        if alive + made > stage["peak"]:
            stage.update(peak=alive + made, alive=alive, made=made)
        return jax.tree.map(
            lambda x, sharding: Phantom(x.shape, x.dtype, sharding),
            compiled.out_info,
            compiled.output_shardings,
        )

    return call


class FromTheHost:
    """An `ActivationStore` in which all activations wait off the device."""

    def __init__(self) -> None:
        self._shapes: dict[Any, dict[int, Any]] = {}

    def prefetch(self, address: Any, slots: Any) -> None:
        pass

    def load(self, address: Any, slots: Any) -> dict[int, Phantom]:
        found = {slot: self._shapes[address][slot] for slot in slots}
        return {slot: Phantom(x.shape, x.dtype, x.sharding) for slot, x in found.items()}

    def save(self, address: Any, arrays: Any, keep: Any = ()) -> None:
        self._shapes.setdefault(address, {}).update(described(arrays))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", choices=["v5e", "h100", "cpu"])
    parser.add_argument(
        "--model", default="llama-70b", help="or qwen3-235b, a folder or a Hub name"
    )
    parser.add_argument("--devices", type=int, help="default: 8 TPUs, or 1 GPU")
    parser.add_argument("--method", default="gptq")
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--length", type=int, default=2048)
    args = parser.parse_args()
    counts = {"v5e": 8, "h100": 1}
    devices = (
        absent_devices.describe(args.target, args.devices or counts[args.target])
        if args.target in counts
        else jax.devices()[:1]
    )

    typeof = jax.typeof
    jax.jit, jax.typeof = compiling_jit, lambda x: typeof(described(x))
    from benchmarks import llamas
    from jaxcomp.graph.inputs import Inputs
    from jaxcomp.llm import options, settings
    from jaxcomp.llm.data import batching
    from jaxcomp.llm.io import reader
    from jaxcomp.llm.job import block
    from jaxcomp.llm.memory import planner
    from jaxcomp.ptq import engine, stages, store

    trace = stages.Tracer.trace
    stages.Tracer.trace = lambda self, params, x: trace(self, described(params), x)
    with tempfile.TemporaryDirectory() as folder:
        raw = {"llama-70b": llamas.LLAMA_70B, "qwen3-235b": llamas.QWEN3_235B}.get(args.model)
        source = reader.Checkpoint(llamas.write_config(Path(folder), raw) if raw else args.model)
    recipe = {"method": args.method, "scheme": args.scheme, "devices": len(devices)}
    given = options.JobOptions(calibration=["text"], samples=512, length=args.length, **recipe)
    # With a limit of one byte, the plan leaves no activations on the device.
    work = settings.Job.from_options(source, given, settings.Machine(devices[0].platform, 1, 1))
    config, mesh = work.config, jax.sharding.Mesh(np.array(devices), ("devices",))

    def array(shape: tuple[int, ...], dtype: Any) -> Phantom:
        return Phantom(shape, dtype, jax.NamedSharding(mesh, jax.P(*["devices"][: len(shape) - 1])))

    shapes = config.blocks[0].shapes()
    params, _prefetched = (
        reader.nest({name: array(shape, work.dtype) for name, shape in shapes.items()})
        for _ in range(2)
    )
    rows = len(devices) * batching.rows_per_device(
        512, args.length, len(devices), work.batch_tokens
    )
    shape = rows, args.length
    inputs = described((array((*shape, config.width), work.working_dtype), array(shape, bool)))
    streams, waiting = store.BOTH if work.recipe.correction else store.QUANTIZED, FromTheHost()
    plain = Inputs(tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs), {})
    batches = [*[engine.Batch(plain, streams)] * 2, engine.Batch(plain, store.BOTH, held_out=True)]
    for number, batch in enumerate(batches):
        for stream in batch.streams:
            waiting.save(store.Address(number, stream), dict(enumerate(inputs)))
    with jax.set_mesh(mesh):
        block.BlockSolver(work, {})(0, params, batches, waiting)

    print(
        "| stage | alive, GiB | outputs and temporaries | peak | compile, s |\n" + "|---" * 5 + "|"
    )
    for stage in STAGES.values():
        sizes = " | ".join(f"{stage[key] / 2**30:.3f}" for key in ("alive", "made", "peak"))
        print(f"| {stage['name']} | {sizes} | {stage['seconds']:.1f} |")
    texts = "".join(stage["compiled"].as_text() for stage in STAGES.values())
    calls = re.findall(r'custom_call_target="[^"]*(?:triton|mosaic_gpu|tpu_custom_call).*', texts)
    print(f"The stages call the GPTQ kernel in {sum('gptq_block' in x for x in calls)} places.")
    planned, peak = planner.make(work), max(stage["peak"] for stage in STAGES.values())
    on_device = {term.name: term.bytes for term in planned.terms if term.place == "device"}
    del on_device["cached activations"]
    for stage, names in planned.stages.items():
        print(
            f"Planned for {stage}: {sum(on_device.get(name, 0) for name in names) / 2**30:.3f} GiB"
        )
    ratio = planned.peak_device_bytes / peak
    print(f"The compiler's peak is {peak / 2**30:.2f} GiB. The plan is {ratio:.2f} times that.")
    sys.exit(args.target == "v5e" and peak > 14 * 2**30)


if __name__ == "__main__":
    main()
