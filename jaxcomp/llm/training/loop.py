"""Runs one phase of training: its steps, its held-out scores and its checkpoints."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcomp.coreset import choice
from jaxcomp.graph import hosts
from jaxcomp.llm import malloc
from jaxcomp.llm.compression import Compression
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.llm.training import rows
from jaxcomp.llm.training.distiller import Distiller, Fixed
from jaxcomp.llm.training.rows import Rows
from jaxcomp.llm.training.workspace import Workspace
from jaxcomp.spelling import option

# Held-out text is scored this often in a run, but at least once in so many steps.
_SCORES, _MOST_STEPS_BETWEEN = 10, 50
# A checkpoint follows a score, if this long has passed since the last.
SECONDS_BETWEEN_SAVES = 120


class Start(NamedTuple):
    """The held-out KL that a phase has to beat, and the rows that it trains on."""

    kl: float
    chosen: list[int]


@dataclasses.dataclass(frozen=True)
class Loop:
    """One phase. `steps` are its numbers within the whole run."""

    run: Compression
    distiller: Distiller
    fixed: Fixed
    text: Rows
    space: Workspace
    name: str
    steps: range
    seed: int
    track: Track

    def kl(self, trained: Params) -> float:
        """The mean on the held-out rows."""
        held_out = self.text.held_out
        return float(self._divergences(trained, held_out).sum() / sum(map(len, held_out)))

    def start(self, untrained: Params) -> Start:
        """Scores a model that training has not touched, and chooses any coreset by its errors."""
        training, chosen = self.text.training, np.arange(len(self.text.training))
        if self.run.coreset is not None:
            track = self.track("Choosing a coreset", -(-len(training) // self.run.batch))
            odds = self._divergences(untrained, training, track) / [*map(len, training)]
            keys = choice.drawn(np.maximum(odds, 0), np.random.default_rng(self.seed))
            chosen = choice.select(keys, None, self.run.coreset)
        return Start(self.kl(untrained), chosen.tolist())

    def _divergences(self, trained: Params, some: Sequence[np.ndarray], turns: Any = None) -> Any:
        size, parts = self.run.batch, []
        for turn in turns or range(-(-len(some) // size)):
            batch = self._batch(some[turn * size :][:size])
            parts.append(np.asarray(self.distiller.divergences(trained, self.fixed, *batch)))
        return np.concatenate(parts)[: len(some)]

    def _batch(self, some: Sequence[np.ndarray]) -> list[jax.Array]:
        return [*map(self.distiller.on.rows, rows.batch(some, self.run.batch, self.run.job.length))]

    def train(self, first: list[Params], start: Start) -> tuple[Params, float]:
        """Returns the trained parts, and their KL. It takes the first ones out of `first`."""
        state, saved = self.distiller.start(first.pop()), self.space.last_step()
        if self.steps.start < saved <= self.steps.stop:
            LOG.info("Going on after step %s of %s.", saved, self.run.steps)
            state = jax.tree.map(_described, state)  # That frees the arrays.
            state = self.space.restore(saved, state)
        done, chosen, kl = max(saved, self.steps.start), np.array(start.chosen), None
        if done < self.steps.stop:
            self._note_rate(done)
        every = min(max(self.run.steps // _SCORES, 1), _MOST_STEPS_BETWEEN)
        last_save, losses = time.monotonic(), list[jax.Array]()
        malloc.trim()
        for turn in self.track(self.name, self.steps.stop - done):
            taken = rows.at_step(chosen, done + turn, self.run.batch, self.seed)
            batch = self._batch([self.text.training[number] for number in taken])
            if losses:  # The batch was made while the devices worked.
                self._require_finite(float(losses.pop()), done + turn)
            state, loss = self.distiller.step(state, self.fixed, *batch)
            losses.append(loss)
            if (step := done + turn + 1) % every and step < self.steps.stop:
                continue
            self._require_finite(float(losses.pop()), step)
            self._require_finite(kl := self.kl(state.trained), step)
            LOG.info("Step %s of %s: held-out KL %.4f.", step, self.run.steps, kl)
            is_due = time.monotonic() - last_save >= SECONDS_BETWEEN_SAVES
            if hosts.as_on_first(is_due) or step == self.steps.stop:
                self.space.save(step, state)
                last_save = time.monotonic()
                malloc.trim()
        return state.trained, self.kl(state.trained) if kl is None else kl

    def _note_rate(self, step: int) -> None:
        """Records from which step on each rate held, since a job may go on with another."""
        rates = [each for each in self.space.note("rates") or () if each[0] < step]
        if not rates or rates[-1][1] != self.run.rate:
            if rates:
                LOG.info("The rate was %g, and is %g from here on.", rates[-1][1], self.run.rate)
            rates.append([step, self.run.rate])
        self.space.keep("rates", rates)

    def _require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            saved = self.space.last_step()
            kept = f"goes on from the checkpoint after step {saved}" if saved else "starts again"
            raise ValueError(
                f"The loss is not finite at step {step}, so nothing was written. With a lower "
                f"{option('rate')} than {self.run.rate:g}, the same job {kept}."
            )


def _described(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
