"""Solves neighbouring blocks at once, each on its own device, from the float model's inputs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxcomp.llm import scoring
from jaxcomp.llm.data.batching import Tokens
from jaxcomp.llm.job.block import Block, BlockSolver
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.settings import Job
from jaxcomp.ptq.engine import Batch


class LayerParallel:
    """A batch holds the float model's activations: in `exact` if it is held out, and otherwise in
    `quantized`, since they are what the next block is calibrated on.
    """

    def __init__(self, job: Job, tokens: Sequence[Tokens], devices: list[Any]) -> None:
        self._job, self._devices = job, devices
        self._solvers = [BlockSolver(job, tokens) for _ in devices]

    def __call__(
        self,
        numbers: Sequence[int],
        params: list[Params],
        batches: list[Batch],
        release: Callable[[], object],
    ) -> list[Block]:
        """Replaces each of the batches by the last block's output for it."""
        release()
        inputs: list[list[Batch]] = [[] for _ in numbers]
        moving: dict[tuple[int, int], np.ndarray] = {}

        def forward(step: int, place: int) -> None:
            batch, shelf = batches[index := step - place], batches[index].store
            x = (
                moving.pop((place, index))
                if place
                else (batch.exact or batch.quantized).stored.rows()
            )
            held = shelf.hold(x)
            exact = held if self._job.recipe.correction and not batch.held_out else None
            inputs[place].append(batch._replace(quantized=held, exact=exact))
            y = self._run(numbers[place], params[place], held.stored.load())
            if place + 1 < len(numbers):
                moving[place + 1, index] = y
            else:
                field = "exact" if batch.held_out else "quantized"
                batches[index] = batch._replace(**{field: shelf.hold(y)})

        def solve(place: int) -> Block:
            return self._solvers[place](numbers[place], params[place], inputs[place], lambda: None)

        with ThreadPoolExecutor(len(numbers)) as pool:
            # The float pass is a pipeline: each device is one batch behind the one before it.
            for step in range(len(batches) + len(numbers) - 1):
                busy = (place for place in range(len(numbers)) if 0 <= step - place < len(batches))
                self._on_devices(pool, functools.partial(forward, step), busy)
            blocks = self._on_devices(pool, solve, range(len(numbers)))
        for index, batch in enumerate(batches):
            if batch.held_out:
                x = batch.quantized.stored.rows()
                for device, block in zip(self._devices, blocks, strict=False):
                    with jax.default_device(device):
                        x = self._run(block.number, block.params, x)
                batches[index] = batch._replace(quantized=batch.store.hold(x))
        return blocks

    def _run(self, number: int, params: Params, x: Any) -> np.ndarray:
        config = self._job.config
        return np.asarray(scoring.run_block(config, params, x, config.windows[number]))

    def _on_devices(
        self, pool: ThreadPoolExecutor, function: Callable[[int], Any], places: Iterable[int]
    ) -> list[Any]:
        def call(place: int) -> Any:
            with jax.default_device(self._devices[place]):
                return function(place)

        return list(pool.map(call, places))
