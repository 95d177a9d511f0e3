"""Runs the notebook that prunes a language model, and compares its pair with the saved folders.

python -m benchmarks.saved_pair      # needs the `parity` extra
"""

import json
import time
from typing import Any

import jax
import numpy as np

from benchmarks.scripts import EXAMPLES
from jaxcomp import llm


def main() -> None:
    scope: dict[str, Any] = {}
    start, notebook = time.perf_counter(), EXAMPLES / "prune_language_model.ipynb"
    for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), scope)
    print(f"The notebook took {time.perf_counter() - start:.0f} s.")
    (apply, params), tokens = scope["small"], scope["unseen"][0]
    llm.save("out/pruned-float32", apply, params)
    expected = jax.nn.log_softmax(jax.jit(apply)(params, tokens[None])[0, :-1])

    import torch

    from benchmarks.transformers_scores import load, log_probabilities

    for folder in ("out/pruned-float32", "out/pruned"):
        error = expected - log_probabilities(load(folder), torch.tensor(tokens).long()).numpy()
        kl = (np.exp(expected) * error).sum(-1).mean()
        print(f"{folder}: log-probabilities differ by {abs(error).max():.2g} at most. KL {kl:.2g}")


if __name__ == "__main__":
    main()
