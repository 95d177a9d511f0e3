"""Time and peak memory of `save`, `load` and `export` as a model grows, beside Orbax alone.

    python benchmarks/large_files.py [GB ...]

Each step runs in a new process. The files go to the temporary folder, which needs twice the size.
"""

import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

WIDTH, PRIME = 4096, 100_003


def apply(params, x):
    for weight in params["layers"]:
        x = x @ weight
    return x + params["odd"][:WIDTH]


def create(gigabytes):
    import jax.numpy as jnp

    count = round(gigabytes * 1e9 / (4 * WIDTH**2))
    layers = [jnp.roll(jnp.eye(WIDTH), i, 0).block_until_ready() for i in range(count)]
    return {"layers": layers, "odd": jnp.ones(PRIME)}


def step(name, gigabytes, folder):
    import jax
    import numpy as np
    from orbax.checkpoint import v1 as ocp

    import jaxcomp

    def run_exported():
        model = jax.export.deserialize(bytearray(folder.read_bytes()))
        if not model.in_tree.children()[1].num_leaves:
            return model.call(x)
        return model.call(x, weights=list(np.lib.npyio.NpzFile(folder).values()))

    x = np.ones((1, WIDTH), np.float32)
    params = create(gigabytes) if name in ("Orbax save", "save", "export") else None
    context = ocp.Context()
    context.array.saving.use_compression = False
    action = {
        "Orbax save": lambda: ocp.save(folder, params),
        "Orbax load": lambda: apply(ocp.load(folder), x),
        "save": lambda: jaxcomp.save(folder, apply, params),
        "load": lambda: apply(jaxcomp.load(folder, apply)[1], x),
        "export": lambda: jaxcomp.export(folder, apply, params, x),
        "run the export": run_exported,
    }[name]
    start = time.perf_counter()
    with context, warnings.catch_warnings(action="ignore"):
        output = jax.block_until_ready(action())
    seconds = time.perf_counter() - start
    assert output is None or (output == 2).all()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"| {gigabytes} | {name} | {seconds:.1f} | {peak:.1f} |", flush=True)


def main(sizes):
    print("| GB | Step | Seconds | Peak GB |\n|---|---|---|---|", flush=True)
    for size in sizes:
        for steps in (("Orbax save", "Orbax load"), ("save", "load"), ("export", "run the export")):
            with tempfile.TemporaryDirectory() as home:
                for name in steps:
                    command = [sys.executable, __file__, "--step", name, size, f"{home}/model"]
                    subprocess.run(command, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        step(sys.argv[2], float(sys.argv[3]), Path(sys.argv[4]))
    else:
        main(sys.argv[1:] or ["1.25", "2.5", "5"])
