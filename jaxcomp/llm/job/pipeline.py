"""Takes a job through its blocks. The next is read, and the last written, while one computes."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.graph.inputs import Inputs
from jaxcomp.llm import malloc, scoring
from jaxcomp.llm.data import batching
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.io import derived
from jaxcomp.llm.io.reader import Checkpoint, nest
from jaxcomp.llm.io.writer import Writer
from jaxcomp.llm.job import distributed, offload, replay, survey, tables
from jaxcomp.llm.job.block import MASK, STATES, BlockSolver, Solved
from jaxcomp.llm.job.distributed import Cluster
from jaxcomp.llm.job.layer_parallel import LayerParallel
from jaxcomp.llm.job.offload import OffloadStore
from jaxcomp.llm.job.preparation import Prepared
from jaxcomp.llm.job.resume import Workspace
from jaxcomp.llm.job.snapshots import Snapshots
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.llm.settings import Job
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.store import BOTH, QUANTIZED, Address, Stream


class Pipeline:
    """One run of a job, from tokens to shards and scores. Close it after use.

    It holds the activations of every batch, and one block's weights. The calibration batches come
    first, and then the held-out ones, which ride along in both models to be scored at the end.

    Args:
      starts: the tokens that the model's prompts begin with.
      rooms: the bytes of each device's activations that may wait on it, and on its host.
      devices: those of all hosts.
      writer: host 0's, or None on the others.
    """

    def __init__(
        self,
        job: Job,
        checkpoint: Checkpoint,
        data: Calibration,
        prepared: Prepared,
        *,
        starts: list[int],
        rooms: tuple[int, int],
        devices: list[jax.Device],
        space: Workspace,
        snapshots: Snapshots,
        writer: Writer | None,
    ) -> None:
        self._job, self._checkpoint, self._devices = job, checkpoint, devices
        self._space, self._snapshots, self._writer = space, snapshots, writer
        self._prepared = prepared
        self._cluster = Cluster(devices[: job.shards])
        self._is_scored = checkpoint.predicts and any(len(sequence) > 1 for sequence in data.check)
        # Even without any text, there must be a batch to find the layers with.
        sequences = data.sequences if job.recipe.needs_data else []
        # A vocabulary lists its common tokens first, and the text may be of one kind.
        common = range(min(job.openings // 2, job.config.vocabulary) if job.recipe.tune else 0)
        alone = batching.openings([starts, common, *sequences], job.openings)
        openings, texts, checked = (
            batching.batches(each, max(map(len, each), default=1), job.shards, job.batch_tokens)
            for each in (alone, sequences, data.check or [[0]])
        )
        fitted = texts + openings
        self._tokens, self._batches = fitted + checked, list[Batch]()
        corrected = batching.spread(fitted, job.correction_share(sum(map(len, sequences))))
        for number, (ids, mask) in enumerate(self._tokens):
            states = jax.ShapeDtypeStruct((*ids.shape, job.config.width), job.working_dtype)
            inputs = Inputs((states, jax.ShapeDtypeStruct(mask.shape, bool)), {})
            held_out = number >= len(fitted)
            both = held_out or number in corrected
            self._batches.append(Batch(inputs, BOTH if both else QUANTIZED, held_out))
        sizes = [
            tokens.ids.size // job.shards * job.token_bytes(len(batch.streams))
            for tokens, batch in zip(self._tokens, self._batches, strict=True)
        ]
        self._store = OffloadStore(offload.places(sizes, *rooms), self._cluster, space.spill)
        self._solver = BlockSolver(job, prepared.cache_scales)
        self._parallel = None
        if job.layer_parallel:
            self._parallel = LayerParallel(
                job, prepared.cache_scales, self._batches, self._store, devices
            )

    def start(self, finished: int, track: Track) -> None:
        """Rebuilds the activations that follow this many blocks, from a snapshot or the tokens."""
        if not (first := self._restore(finished)):
            with hosts.together():
                self._embed(write=not finished)
        for step in track("Replaying", finished - first) if finished > first else ():
            number = first + step
            block = replay.read_block(self._job, self._space.folder, number, self._writer)
            (params,) = self._read([number])
            if self._parallel is not None:
                self._parallel.replay(number, params, block)
            else:
                with self._cluster.in_force():
                    self._solver(number, params, self._batches, self._store, block)

    def run(self, finished: int, track: Track) -> None:
        """Quantizes the remaining blocks, in rounds of as many as are solved at once."""
        depth, stride = self._job.config.depth, len(self._devices) // self._job.shards
        rounds = [range(n, min(n + stride, depth)) for n in range(finished, depth, stride)]
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            writing: Future[None] = writer.submit(lambda: None)
            reading = reader.submit(self._read, rounds[0] if rounds else ())
            for turn in track("Quantizing", len(rounds)):
                numbers, current = rounds[turn], reading
                reading = reader.submit(self._read, range(numbers.stop, depth)[:stride])
                solved = self._solve(numbers, current.result())
                with hosts.together():
                    writing.result()
                writing = writer.submit(self._write, solved)
                if numbers.stop < depth:
                    self._snapshots.offer(
                        numbers.stop,
                        {key: self._store.activation(at, STATES) for key, at in self._addresses()},
                    )
            with hosts.together():
                writing.result()

    def score(self) -> scoring.Scores | None:
        """Compares the two models on the held-out text, and frees the store. Host 0 gets it."""
        if not self._is_scored:
            return None
        held_out = [number for number, batch in enumerate(self._batches) if batch.held_out]
        outputs = [
            [hosts.whole(self._store.load(Address(n, stream), [STATES])[STATES]) for n in held_out]
            for stream in BOTH
        ]
        self.close()
        with hosts.together():
            if self._writer is None:
                return None
            malloc.trim()
            spec, dtype = self._job.config, self._job.working_dtype
            heads = dict.fromkeys(BOTH, head := self._checkpoint.head(dtype))
            name = spec.head if spec.head in self._checkpoint.tensors else spec.embedding
            if (table := self._prepared.tables.get(name)) is not None:
                weight = jax.device_put(tables.expanded(table, dtype))
                heads["quantized"] = head | {"lm_head": {"weight": weight}}
            models = (scoring.Hidden(spec, heads[s], x) for s, x in zip(BOTH, outputs, strict=True))
            return scoring.score([self._tokens[number] for number in held_out], *models)

    def close(self) -> None:
        self._snapshots.close()
        self._store.close()

    def _addresses(self) -> Iterator[tuple[str, Address]]:
        """Yields all that the store holds between blocks, each with a name for snapshots."""
        for number, batch in enumerate(self._batches):
            only_float = self._parallel is not None and not batch.held_out
            streams: tuple[Stream, ...] = ("float",) if only_float else batch.streams
            for stream in streams:
                shape = "x".join(map(str, self._tokens[number].ids.shape))
                yield f"{number} {stream} {shape}", Address(number, stream)

    def _save(self, address: Address, states: jax.Array | np.ndarray) -> None:
        mask = distributed.own_rows(self._tokens[address.batch].mask)
        self._store.save(address, {STATES: states, MASK: mask})

    def _embed(self, write: bool) -> None:
        spec, dtype, packed = self._job.config, self._job.working_dtype, self._prepared.tables
        stored = self._checkpoint.read_ends()
        if write and self._writer is not None:
            self._writer.write_ends({**stored, **packed}, self._prepared.reports)
        # An accelerator is sent the table, which is less than a row for each token.
        placed = np.asarray if self._job.machine.platform == "cpu" else jax.device_put
        ends = dict.fromkeys(BOTH, stored | {spec.embedding: placed(stored[spec.embedding])})
        if spec.embedding in packed:
            table = tables.expanded(packed[spec.embedding], self._job.dtype)
            ends["quantized"] = stored | {spec.embedding: placed(table)}
        for _, address in self._addresses():
            ids = distributed.own_rows(self._tokens[address.batch].ids)
            states = survey.embedded(spec, ends[address.stream], ids, dtype).block_until_ready()
            self._save(address, states if self._cluster.mesh is None else np.asarray(states))

    def _restore(self, finished: int) -> int:
        """Loads the last usable snapshot that every host has. Returns its blocks, or else 0."""
        common = set(range(finished + 1)).intersection(
            *hosts.json_from_each_host(self._snapshots.saved())
        )
        for blocks in sorted(common, reverse=True):
            missing = dict(self._addresses())
            with contextlib.suppress(ValueError, KeyError):
                for name, states in self._snapshots.load(blocks):
                    self._save(missing.pop(name), states)
            if not any(hosts.from_each_host(len(missing))):
                return blocks
            LOG.warning("The activations saved after block %s are damaged, and not used.", blocks)
        return 0

    def _read(self, numbers: Sequence[int]) -> list[Params]:
        spec, result = self._job.config, []
        # With scales of 0, the float model's cache is not rounded.
        unscaled = {name: derived.zeros(x) for name, x in self._prepared.cache_scales.items()}
        tensors = self._checkpoint.tensors | unscaled
        for device, number in zip(self._devices, numbers, strict=False):
            cluster = self._cluster if self._parallel is None else Cluster([device], True)
            names, prefix = spec.blocks[number].shapes(), spec.prefix(number)
            result.append(nest({name: cluster.read(tensors[prefix + name]) for name in names}))
        return result

    def _solve(self, numbers: Sequence[int], params: list[Params]) -> list[Solved]:
        """Returns a round of blocks, on the host."""
        if self._parallel is not None:
            solved = self._parallel(numbers, params)
        else:
            with self._cluster.in_force():
                solved = [self._solver(numbers[0], params[0], self._batches, self._store)]
        gather = hosts.gather if self._job.hosts > 1 else jax.device_get
        return [block._replace(weights=gather(block.weights)) for block in solved]

    def _write(self, solved: list[Solved]) -> None:
        while solved and self._writer is not None:
            number, weights, reports = solved.pop(0)
            job = self._job
            folded = job.config.blocks[number].fold(weights, job.folding_format(number), job.dtype)
            replay.keep_unfolded(self._space.folder, number, weights, self._writer.rescaled(folded))
            self._writer.write_block(number, folded, reports)
