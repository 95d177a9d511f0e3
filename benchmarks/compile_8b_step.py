"""Compiles both steps of `compress` on Llama 3 8B's shape, for devices that are absent.

    python -m benchmarks.compile_8b_step h100      # in an environment that `.ci/kernels` makes

Nothing is run. It fails if the compiler counts more memory on a device than the plan does.
"""

import argparse
import dataclasses
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import absent_devices, llamas
from jaxcomp.llm import options, settings, shaping
from jaxcomp.llm.compression import Compression
from jaxcomp.llm.io.reader import Checkpoint, nest
from jaxcomp.llm.job.block_tuning import vectors_of
from jaxcomp.llm.memory import training
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.training import optimizers
from jaxcomp.llm.training.devices import EVERY, Devices
from jaxcomp.llm.training.distiller import Distiller, Fixed
from jaxcomp.llm.training.stacked import Stacked, ends_of
from jaxcomp.numerics import learned_format
from jaxcomp.ptq.tuning import Tuned


def zeros(spec: Spec, dtype: Any) -> dict[str, Any]:
    ends = {spec.parameter_name(name): shape for name, shape in spec.outer_shapes().items()}
    stack = {name: (spec.depth, *shape) for name, shape in spec.blocks[0].shapes().items()}
    ends, stack = (nest({n: jnp.zeros(s, dtype) for n, s in x.items()}) for x in (ends, stack))
    return ends | {"layers": [stack]}


def packed(run: Compression) -> dict[str, Any]:
    """A pruned model after GPTQ, with its `Tuned`."""
    block, format_ = run.job.config.blocks[0], run.job.recipe.format
    layout = learned_format.Layout(format_, (0,))

    def one(params: Any) -> tuple[Any, Tuned]:
        params = jax.tree.map(
            lambda w: (
                learned_format.to_packed(w, learned_format.fitted(layout, w)) if w.ndim > 1 else w
            ),
            params,
        )
        formats = {f"{name.replace('.', '/')}/weight": format_ for name in block.layers()}
        return params, Tuned.of(params, None, formats, vectors_of(block))

    model = zeros(run.job.config, run.job.dtype)
    layers, tuned = jax.lax.map(one, model["layers"][0])
    return model | {"layers": [layers], "tuned": [tuned]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", choices=["h100", "v5e"])
    parser.add_argument("--devices", type=int, default=8)
    args = parser.parse_args()
    devices = absent_devices.describe(args.target, args.devices)
    on, platform = Devices.of(devices, 1, False), devices[0].platform
    with tempfile.TemporaryDirectory() as folder:
        source = Checkpoint(llamas.write_config(Path(folder), llamas.LLAMA_8B))
    given = options.CompressOptions(keep=0.75, data=["text"], devices=args.devices)
    run = Compression.from_options(source, given, settings.Machine(platform, None, None))
    plan, dtype = training.make(run), run.job.working_dtype

    def described(make: Any) -> Any:
        shapes = jax.eval_shape(make)
        placed = on.shardings(shapes)
        return jax.tree.map(lambda x, s: x.update(sharding=s), shapes, placed)

    teacher = described(lambda: zeros(source.config, dtype))
    floats, codes = (
        described(lambda: zeros(source.config, jnp.float32)),
        described(lambda: packed(run)),
    )
    whole = Stacked.of(source.config, dtype)
    stops = {"mlp": range(run.sizes["mlp"], source.config.blocks[0].mlp.width)}
    groups = shaping.find_groups(source.raw_config, whole, floats, stops)
    phases = {
        "pruning": (whole, floats, ("layers", "norm"), optimizers.pruning(groups, 800, run.rate)),
        "tuning codes": (
            Stacked.of(run.job.config, dtype),
            codes,
            ("tuned",),
            optimizers.finishing(200, run.rate),
        ),
    }
    shape, rows = (run.batch, run.job.length), on.sharding(jax.P(EVERY))
    batch = [jax.ShapeDtypeStruct(shape, each, sharding=rows) for each in (jnp.int32, bool)]
    on_device = {term.name: term.bytes for term in plan.terms if term.place == "device"}

    print(
        "| phase | compiler, GiB | plan, GiB | plan / compiler | compile, s |\n" + "|---" * 5 + "|"
    )
    fits = True
    for name, (student, model, keys, optimizer) in phases.items():
        trained = {key: model[key] for key in keys}
        rest = {k: v for k, v in (model | ends_of(teacher)).items() if k not in keys}
        student = dataclasses.replace(student, keeps_products=run.keeps_products)
        matched, probing = tuple(range(source.config.depth)), 16 * (name == "pruning")
        distiller = Distiller(on, student, whole, optimizer, run.chunk, None, matched, probing)
        state, everywhere = jax.eval_shape(distiller.start, trained), on.sharding(jax.P())
        state = jax.tree.map(lambda x, s=everywhere: x.update(sharding=s), state)._replace(
            trained=trained
        )
        start, lowering = time.monotonic(), {"gpu": "cuda"}.get(platform, platform)
        with jax.sharding.use_abstract_mesh(on.mesh.abstract_mesh):
            traced = Distiller.step.trace(distiller, state, Fixed(rest, teacher), *batch)
            memory = traced.lower(lowering_platforms=(lowering,)).compile().memory_analysis()
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        peak += memory.output_size_in_bytes - memory.alias_size_in_bytes
        planned = sum(on_device.get(term, 0) for term in plan.stages[name])
        figures = f"{peak / 2**30:.2f} | {planned / 2**30:.2f} | {planned / peak:.2f}"
        print(f"| {name} | {figures} | {time.monotonic() - start:.0f} |", flush=True)
        fits &= peak <= planned
    sys.exit(not fits)


if __name__ == "__main__":
    main()
