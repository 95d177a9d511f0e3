"""The two phases of training: pruning the float model and, after GPTQ, tuning its codes.

A layer's groups of inputs are known only once its channels are. So quantizers go on in GETA's
cool-down, from GPTQ's result, and not before.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
import optax

from jaxcomp.graph import hosts
from jaxcomp.graph.pruning.shrink import shrink
from jaxcomp.llm import dropping, malloc, shaping
from jaxcomp.llm.compression import Compression
from jaxcomp.llm.data import batching
from jaxcomp.llm.io import reader, saving
from jaxcomp.llm.io.reader import Checkpoint, nest
from jaxcomp.llm.job import tables
from jaxcomp.llm.job.block_tuning import vectors_of
from jaxcomp.llm.job.run import Packed
from jaxcomp.llm.models import resizing
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.llm.training import optimizers
from jaxcomp.llm.training.devices import Devices
from jaxcomp.llm.training.distiller import Distiller, Fixed
from jaxcomp.llm.training.loop import Loop, Start
from jaxcomp.llm.training.rows import Rows
from jaxcomp.llm.training.stacked import Stacked, ends_of
from jaxcomp.llm.training.workspace import Workspace
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq.tuning import Tuned
from jaxcomp.spelling import option

# Blocks and experts are ranked on this many rows.
_RANKING_ROWS = 4


class Outcome(NamedTuple):
    """The held-out KL before a phase and after it."""

    before: float
    after: float


@dataclasses.dataclass(frozen=True)
class Phases:
    """What both share. Each loads the teacher anew, so that GPTQ has the memory in between."""

    run: Compression
    checkpoint: Checkpoint
    text: Rows
    on: Devices
    space: Workspace
    seed: int
    track: Track

    def prune(self) -> None:
        """Leaves the smaller float model in the workspace, and its `Outcome` in a note."""
        run, on, kept = self.run, self.on, self._kept()
        start = kept.model(self.checkpoint)
        read = kept.reader(self.checkpoint, self.checkpoint.block_on_host)
        teacher, student = self._teacher(), Stacked.of(start.config, run.dtype)
        ends = self.checkpoint.ends_on_host()
        trained = on.put(ends if "residual" in run.sizes else {"norm": ends["norm"]}, np.float32)
        del ends
        trained["layers"] = student.stacks(on, lambda n: on.put(read(n), np.float32))
        fixed = Fixed({k: v for k, v in ends_of(teacher).items() if k not in trained}, teacher)

        full, groups = resizing.dimensions(start.raw_config), None
        if fading := [name for name in run.sizes if name in shaping.CHANNELS]:
            stops = {name: range(run.sizes[name], full[name].size) for name in fading}
            groups = shaping.find_groups(start.raw_config, student, fixed.student | trained, stops)
        steps = range(run.pruning_steps)
        optimizer = optimizers.pruning(groups, len(steps), run.rate)
        probing = optimizers.probing_steps(len(steps)) if groups else 0
        loop = self._loop("Pruning", steps, student, fixed, optimizer, probing)
        if (noted := self.space.note("pruning")) is None:
            untrained = trained
            if groups:
                lightest = functools.partial(optimizers.by_magnitude, groups)
                untrained = jax.jit(lightest, out_shardings=on.shardings(trained))(trained)
            self.space.keep("pruning", noted := loop.start(untrained))
            del untrained
        first, begin = [trained], Start(*noted)
        del trained
        trained, kl = loop.train(first, begin)
        if not kl < begin.kl:
            raise ValueError(
                f"Training made the pruned model worse: its held-out KL is {kl:.4f}, and was "
                f"{begin.kl:.4f} without training. Nothing was written. Pass "
                f"{option('restart', True)} with a lower {option('rate')} than {run.rate:g}, or "
                f"with more {option('steps')}."
            )
        model = fixed.student | trained
        del loop, fixed, teacher, trained
        self.space.keep("pruned", Outcome(begin.kl, kl))
        if groups:
            model = shrink(student, model, groups)[1]
        model["layers"] = on.unstack(model["layers"], lambda block: block)
        small, model = shaping.narrowed(start, model)
        source, blocks = self.checkpoint, f"{small.config.names.blocks}."
        wide = (
            name for name, x in source.tensors.items() if x.dtype.itemsize > source.dtype.itemsize
        )
        exact = {
            name.removeprefix(blocks).partition(".")[2] for name in wide if name.startswith(blocks)
        }
        model = reader.cast(model, source.dtype, but=(*exact, *small.config.names.exact))
        saving.save(small, model, self.space.pruned)
        del model
        malloc.trim()

    def _kept(self) -> dropping.Kept:
        if not self.run.sizes.keys() & {"blocks", "experts"}:
            return dropping.Kept.everything(self.checkpoint)
        if (kept := self.space.note("kept")) is None:
            with hosts.together():
                if jax.process_index() == 0:
                    rows = [row.tolist() for row in self.text.training[:_RANKING_ROWS]]
                    batches, source = batching.batches(rows, self.run.job.length), self.checkpoint
                    measuring = source.ends(), source.block, batches, self.run.sizes, self.track
                    kept = dropping.choose(source, *measuring)
            self.space.keep("kept", kept := hosts.as_on_first(kept))
        return dropping.Kept(*kept)

    def finish(self, pruned: Checkpoint, packed: Packed) -> tuple[list[Params], Outcome]:
        """Returns the blocks, packed and on the devices. They are GPTQ's, unless training won."""
        run, on, job = self.run, self.on, packed.job
        formats = [_formats(packed, number) for number in range(job.config.depth)]
        kinds = [*zip(job.config.blocks, formats, strict=True)]
        student = Stacked.of(job.config, run.dtype, kinds)

        def read(number: int) -> tuple[Params, Tuned]:
            solved, block = on.put(nest(packed.block(number))), job.config.blocks[number]
            original, vectors = on.put(pruned.block_on_host(number)), tuple(vectors_of(block))
            return solved, _started(formats[number], vectors, solved, original)

        layers, tuned = map(list, zip(*student.stacks(on, read), strict=True))
        teacher = self._teacher()
        ends = {k: v for k, v in ends_of(teacher).items() if k != "norm"}
        own = self.ends(pruned, packed)
        is_changed = bool(packed.tables) or "residual" in run.sizes
        ends |= on.put(own if is_changed else {"norm": own["norm"]}, run.dtype)
        del own
        steps = range(run.pruning_steps, run.steps)
        optimizer = optimizers.finishing(max(len(steps), 1), run.rate)
        fixed = Fixed(ends | {"layers": layers}, teacher)
        loop = self._loop("Tuning", steps, student, fixed, optimizer)
        first = [{"tuned": tuned}]
        del tuned
        if (noted := self.space.note("tuning")) is None:
            self.space.keep("tuning", noted := loop.start(first[0]))
        begin = Start(*noted)
        LOG.info("After %s: held-out KL %.4f.", job.recipe.method, begin.kl)
        trained, kl = loop.train(first, begin)
        del loop, fixed, teacher, ends
        if kl < begin.kl:
            pairs = zip(trained["tuned"], layers, strict=True)
            return on.unstack(pairs, _written), Outcome(begin.kl, kl)
        if steps:
            LOG.warning(
                f"Tuning the codes took the held-out KL from {begin.kl:.4f} to {kl:.4f}, so it was "
                f"undone. A lower {option('rate')} may help."
            )
        return on.unstack(layers, lambda block: block), Outcome(begin.kl, begin.kl)

    @staticmethod
    def ends(pruned: Checkpoint, packed: Packed) -> Params:
        """Those of the quantized model, on the host, with packed tables expanded."""
        spec, dtype = packed.job.config, packed.job.working_dtype
        stored = pruned.read_ends() | {
            n: tables.expanded(x, dtype) for n, x in packed.tables.items()
        }
        return nest({spec.parameter_name(name): x for name, x in stored.items()})

    def _teacher(self) -> Params:
        on, dtype, source = self.on, self.run.dtype, self.checkpoint

        def placed(tree: Params) -> Params:
            return jax.tree.map(lambda x: on.put(x, dtype if x.ndim > 1 else None), tree)

        stacks = Stacked.of(source.config, dtype).stacks(
            on, lambda n: placed(source.block_on_host(n))
        )
        return placed(source.ends_on_host()) | {"layers": stacks}

    def _loop(
        self,
        name: str,
        steps: range,
        student: Stacked,
        fixed: Fixed,
        optimizer: optax.GradientTransformation,
        probing: int = 0,
    ) -> Loop:
        run, kept = self.run, self._kept().blocks
        # A block also stands for those that were dropped after it.
        matched = [number - 1 for number in (*kept[1:], run.source.depth)]
        distiller = Distiller(
            self.on,
            student=dataclasses.replace(student, keeps_products=run.keeps_products),
            teacher=Stacked.of(self.checkpoint.config, run.dtype),
            optimizer=optimizer,
            chunk=run.chunk,
            gradient_bits=run.gradient_bits,
            matched=() if "residual" in run.sizes else tuple(matched),
            probing=probing,
        )
        return Loop(
            run, distiller, fixed, self.text, self.space, name, steps, self.seed, self.track
        )


Formats = tuple[tuple[str, Format], ...]


def _formats(packed: Packed, number: int) -> Formats:
    """Those of a block's packed leaves."""
    spec, formats = packed.job.config, packed.job.formats
    names = {name: spec.prefix(number) + name for name in spec.blocks[number].layers()}
    return tuple(
        (f"{n.replace('.', '/')}/weight", formats[x]) for n, x in names.items() if x in formats
    )


@jax.jit(static_argnums=(0, 1))
def _started(formats: Formats, vectors: tuple[str, ...], solved: Params, original: Params) -> Tuned:
    return Tuned.of(solved, original, dict(formats), vectors)


def _written(pair: tuple[Tuned, Params]) -> Params:
    return pair[0].written(pair[1])
