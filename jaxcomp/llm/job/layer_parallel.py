"""Solves neighbouring blocks at once, each on its own device, from the float model's inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

from jaxcomp.llm.io.reader import nest
from jaxcomp.llm.job.block import MASK, STATES, BlockSolver, Solved
from jaxcomp.llm.job.distributed import Cluster
from jaxcomp.llm.job.offload import OffloadStore
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.dense import Flat, Params
from jaxcomp.llm.settings import Job
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.store import Address, Stream

T = TypeVar("T")


class LayerParallel:
    """Takes a round of blocks, one for each device, in three steps.

    The float model runs through the round, and leaves each block's inputs on that block's device.
    All blocks are solved. Then the held-out batches go through the quantized blocks.

    Args:
      batches: as the engine is to see them within a block.
      store: between rounds, it holds every batch in the float model, and those that are held out
        in the quantized one too.
    """

    def __init__(
        self,
        job: Job,
        cache_scales: Flat,
        batches: Sequence[Batch],
        store: OffloadStore,
        devices: list[jax.Device],
    ) -> None:
        self._job, self._batches, self._store, self._devices = job, batches, store, devices
        self._solvers = [BlockSolver(job, cache_scales, keep_outputs=False) for _ in devices]

    def __call__(self, numbers: Sequence[int], params: Sequence[Params]) -> list[Solved]:
        # A recipe without calibration still needs a batch to find the layers with.
        used = [batch for batch in self._batches if not batch.held_out] or self._batches[:1]
        with contextlib.ExitStack() as stack:
            pool, stores = stack.enter_context(ThreadPoolExecutor(len(numbers))), []
            for device in self._devices[: len(numbers)]:
                store = OffloadStore(
                    self._store.places, Cluster([device], True), self._store.folder
                )
                stores.append(stack.enter_context(contextlib.closing(store)))
            moving: dict[tuple[int, int], np.ndarray] = {}

            def forward(step: int, place: int) -> None:
                address = Address(index := step - place, "float")
                x = moving.pop((place, index)) if place else self._rows(address, STATES)
                for stream in used[index].streams if index < len(used) else ():
                    inputs = {STATES: x, MASK: self._rows(address, MASK)}
                    stores[place].save(Address(index, stream), inputs)
                moving[place + 1, index] = self._run(numbers[place], params[place], x)

            def solve(place: int) -> Solved:
                return self._solvers[place](numbers[place], params[place], used, stores[place])

            # The float pass is a pipeline: each device is one batch behind the one before it.
            count, last = len(self._batches), len(numbers) - 1
            for step in range(count + last):
                busy = (place for place in range(len(numbers)) if 0 <= step - place < count)
                self._on_devices(pool, functools.partial(forward, step), busy)
                if step >= last:
                    self._replace(
                        Address(step - last, "float"), moving.pop((last + 1, step - last))
                    )
            blocks = self._on_devices(pool, solve, range(len(numbers)))
        for device, block in zip(self._devices, blocks, strict=False):
            with jax.default_device(device):
                self._advance(block.number, nest(block.weights), "quantized")
        return blocks

    def replay(self, number: int, params: Params, finished: Flat) -> None:
        """Takes the batches through a block that an earlier run finished."""
        self._advance(number, params, "float")
        self._advance(number, jax.device_put(nest(finished)), "quantized")

    def _advance(self, number: int, params: Params, stream: Stream) -> None:
        for index, batch in enumerate(self._batches):
            if batch.held_out or stream == "float":
                address = Address(index, stream)
                self._replace(address, self._run(number, params, self._rows(address, STATES)))

    def _rows(self, address: Address, slot: int) -> np.ndarray:
        return self._store.activation(address, slot).rows()

    def _replace(self, address: Address, states: np.ndarray) -> None:
        self._store.save(address, {STATES: states}, keep=[MASK])

    def _run(self, number: int, params: Params, x: np.ndarray) -> np.ndarray:
        return np.asarray(decoder.run_block(self._job.config.blocks[number], params, x))

    def _on_devices(
        self, pool: ThreadPoolExecutor, function: Callable[[int], T], places: Iterable[int]
    ) -> list[T]:
        def call(place: int) -> T:
            with jax.default_device(self._devices[place]):
                return function(place)

        return list(pool.map(call, places))
