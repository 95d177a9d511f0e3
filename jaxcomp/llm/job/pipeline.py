"""Takes a job through its blocks. The next is read, and the last written, while one computes."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jaxcomp.graph import hosts
from jaxcomp.llm import malloc, scoring
from jaxcomp.llm.data import batching
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.io.reader import EMBEDDING, Checkpoint, nest, prefix
from jaxcomp.llm.io.staging import Draft
from jaxcomp.llm.job import distributed, offload
from jaxcomp.llm.job.block import Block, BlockSolver, to_tensors
from jaxcomp.llm.job.distributed import Cluster
from jaxcomp.llm.job.layer_parallel import LayerParallel
from jaxcomp.llm.job.offload import Shelf
from jaxcomp.llm.job.resume import Workspace
from jaxcomp.llm.memory.planner import Plan
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.progress import Track
from jaxcomp.llm.settings import Job
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.store import Held


class Pipeline:
    """Only host 0 has a `draft`."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        checkpoint: Checkpoint,
        data: Calibration,
        devices: list[Any],
        space: Workspace,
        draft: Draft | None,
    ) -> None:
        self._job, self._checkpoint, self._devices = job, checkpoint, devices
        self._space, self._draft = space, draft
        self._cluster = Cluster(devices[: job.shards])
        self._is_scored = checkpoint.predicts and any(len(sequence) > 1 for sequence in data.check)
        fitted = batching.batches(data.sequences, job.length, job.shards)
        # There must be a batch to find the layers with, and one to save after the last block.
        self._checked = batching.batches(data.check or [[0]], job.length, job.shards)
        self._tokens = fitted + self._checked
        held_out = [False] * len(fitted) + [True] * len(self._checked)
        sizes = [
            tokens.ids.size // job.shards * job.token_bytes(flag)
            for tokens, flag in zip(self._tokens, held_out, strict=True)
        ]
        self._batches = [
            Batch(None, None, flag, Shelf(place, self._cluster, space.spill))
            for flag, place in zip(held_out, offload.places(sizes, *plan._rooms), strict=True)
        ]

    def embed(self) -> None:
        """Starts from the tokens, and copies the tensors outside the blocks to the draft."""
        job, ends = self._job, self._checkpoint.read_ends()
        if self._draft:
            self._draft.write_shard(0, ends)
        twice = job.recipe.correction > 0 and not job.layer_parallel
        for i, (batch, tokens) in enumerate(zip(self._batches, self._tokens, strict=True)):
            rows = ends[EMBEDDING][distributed.own_rows(tokens.ids)].astype(job.working_dtype)
            x = batch.store.hold(rows)
            self._batches[i] = batch._replace(
                quantized=x, exact=x if twice or batch.held_out else None
            )

    def restore(self, finished: int) -> None:
        """Starts from the activations that were saved after this many blocks."""
        for name, rows in self._space.load(finished):
            field, number = name.split("_")
            batch = self._batches[int(number)]
            self._batches[int(number)] = batch._replace(**{field: batch.store.hold(rows)})

    def run(self, finished: int, track: Track) -> None:
        """Quantizes the remaining blocks, and saves the progress after each round of them."""
        job, depth = self._job, self._job.config.depth
        stride = len(self._devices) // job.shards
        rounds = [range(n, min(n + stride, depth)) for n in range(finished, depth, stride)]
        solver = BlockSolver(job, self._tokens)
        parallel = LayerParallel(job, self._tokens, self._devices) if job.layer_parallel else None
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            writing: Future[None] = writer.submit(lambda: None)
            reading = reader.submit(self._read, rounds[0] if rounds else ())
            for turn in track("Quantizing", len(rounds)):
                numbers, params = rounds[turn], reading.result()
                reading = reader.submit(self._read, range(numbers.stop, depth)[:stride])
                if parallel:
                    solved = parallel(numbers, params, self._batches, writing.result)
                else:
                    with self._cluster.in_force():
                        solved = [solver(numbers[0], params[0], self._batches, writing.result)]
                solved = [block._replace(params=hosts.gather(block.params)) for block in solved]
                writing.result()
                hosts.from_each_host(0)  # The save before that one can go once all have theirs.
                if numbers.stop == depth:
                    self._batches = [b if b.held_out else Batch(None) for b in self._batches]
                writing = writer.submit(self._write, solved, self._activations())
                del solved, params
            writing.result()

    def score(self) -> scoring.Scores | None:
        """Compares the two models on the held-out text. Only host 0 gets the result."""
        if not self._is_scored:
            return None
        pairs = [(batch.quantized, batch.exact) for batch in self._batches if batch.held_out]
        outputs = [[hosts.gather(x.stored.load()) for x in xs] for xs in zip(*pairs, strict=True)]
        if not self._draft:
            return None
        malloc.trim()
        head = self._checkpoint.head(self._job.working_dtype)
        return scoring.score(
            self._checked, *(scoring.Hidden(self._job.config, head, x) for x in outputs)
        )

    def _read(self, numbers: Sequence[int]) -> list[Params]:
        config, tensors, result = self._job.config, self._checkpoint.tensors, []
        names = config.block()
        for device, number in zip(self._devices, numbers, strict=False):
            with jax.default_device(device if self._job.layer_parallel else None):
                flat = {name: self._cluster.read(tensors[prefix(number) + name]) for name in names}
            result.append(nest(flat))
        return result

    def _activations(self) -> dict[str, Held]:
        return {
            f"{field}_{number}": x
            for number, batch in enumerate(self._batches)
            for field, x in (("quantized", batch.quantized), ("exact", batch.exact))
            if x is not None
        }

    def _write(self, solved: list[Block], arrays: dict[str, Held]) -> None:
        previous, finished = solved[0].number, solved[-1].number + 1
        while solved and self._draft:
            done = solved.pop(0)
            layers = [layer._asdict() for layer in done.reports]
            self._draft.write_shard(done.number + 1, to_tensors(self._job, done), layers)
        self._space.save(finished, arrays, previous)
