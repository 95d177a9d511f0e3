"""The two ways to average buckets over workers, with nothing but codes and norms on the wire."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.comm import levels as level_maths
from pallas_kernels.backend import Implementation
from pallas_kernels.bucket_codes import BUCKET, decode, encode
from pallas_kernels.bucket_codes.reference import bits_of

ByGroup = dict[str, jax.Array]
# A CPU adds rows that are decoded apart several times faster, but the program grows with each.
_FEW_WORKERS = 4


class Averaged(NamedTuple):
    """`variance` and `histograms` are this worker's part of a sum. The rest is the same on all."""

    means: ByGroup
    variance: jax.Array
    histograms: ByGroup
    sent_bytes: int


class _Message(NamedTuple):
    """A row of uint32 for each receiver, and how many buckets of each group a row holds."""

    rows: jax.Array
    counts: dict[str, int]
    variance: jax.Array
    histograms: ByGroup


@dataclasses.dataclass(frozen=True)
class Exchange:
    axis: Hashable
    workers: int
    levels: ByGroup
    implementation: Implementation | None

    def gather(self, buckets: ByGroup, key: jax.Array) -> Averaged:
        """Every worker sends all its codes to every other."""
        message = self._write(buckets, 1, key)
        means = self._mean(self._from_all(message), message)
        sent = (self.workers - 1) * message.rows.nbytes
        return Averaged(means, message.variance / self.workers**2, message.histograms, sent)

    def two_stage(self, buckets: ByGroup, key: jax.Array) -> Averaged:
        """Each worker averages one part of every group, rounds that again, and sends it to all."""
        keys = jax.random.split(key)
        first = self._write(buckets, self.workers, keys[0])
        parts = self._mean(jax.lax.all_to_all(first.rows, self.axis, 0, 0), first)
        second = self._write(parts, 1, keys[1])
        # The owner of a part reads its own message too, so that it has what the others have.
        means = self._read(self._from_all(second), second)
        variance = first.variance / self.workers**2 + second.variance
        return Averaged(
            means, variance, first.histograms, 2 * (self.workers - 1) * second.rows.nbytes
        )

    def _from_all(self, message: _Message) -> jax.Array:
        return jax.lax.all_gather(message.rows[0], self.axis, to="invarying")

    def _mean(self, rows: jax.Array, like: _Message) -> ByGroup:
        """Returns the mean of the rows' buckets."""
        if self.workers > _FEW_WORKERS:
            return {
                label: (values / self.workers).reshape(self.workers, -1, BUCKET).sum(0)
                for label, values in self._read(rows, like).items()
            }
        each = [self._read(row, like) for row in jnp.split(rows, self.workers)]
        return jax.tree.map(lambda *values: sum(x / self.workers for x in values), *each)

    def _write(self, buckets: ByGroup, receivers: int, key: jax.Array) -> _Message:
        columns, counts, histograms, variance = [], {}, {}, jnp.float32(0)
        keys = jax.random.split(key, (len(buckets), 2))
        for (label, values), (rounding, sampling) in zip(buckets.items(), keys, strict=True):
            levels, counts[label] = self.levels[label], len(values) // receivers
            words, norms = encode(values, levels, rounding, implementation=self.implementation)
            columns += [each.reshape(receivers, -1) for each in (words, norms.view(jnp.uint32))]
            sample = level_maths.sample(values, norms, sampling)
            variance += level_maths.variance(*sample, levels)
            histograms[label] = level_maths.histogram(*sample)
        return _Message(jnp.concat(columns, axis=1), counts, variance, histograms)

    def _read(self, rows: jax.Array, like: _Message) -> ByGroup:
        """Returns the buckets of all the rows, one row's after another's."""
        result, start = {}, 0
        for label, count in like.counts.items():
            levels = self.levels[label]
            per_bucket = bits_of(levels) * BUCKET // 32
            words, norms = jnp.split(
                rows[:, start : start + count * (per_bucket + 1)], [count * per_bucket], 1
            )
            operands = words.reshape(-1, per_bucket), norms.ravel().view(np.float32), levels
            result[label] = decode(*operands, implementation=self.implementation)
            start += count * (per_bucket + 1)
        return result
