"""The definition of bit packing.

The last axis becomes one little-endian stream of bits in uint32 words: code i takes bits i * b to
(i + 1) * b - 1, so 32 codes fill b words. Codes are unsigned, and spare bits are zero.
"""

import jax
import jax.numpy as jnp
import numpy as np

WORD = 32


def _runs(x: jax.Array, length: int) -> jax.Array:
    """Pads the last axis with zeros, and cuts it into runs of `length`."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % length)])
    return padded.reshape(*x.shape[:-1], -1, length)


def _places(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """For each code of a run, the word that it starts in and its first bit there."""
    if not 1 <= bits < WORD:
        raise ValueError(f"Codes take 1 to {WORD - 1} bits, not {bits}.")
    word, shift = np.divmod(np.arange(WORD) * bits, WORD)
    return word, shift.astype(np.uint32)


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Packs [..., n] codes below 2 ** bits into [..., ceil(n * bits / 32)] words."""
    word, shift = _places(bits)
    if WORD % bits == 0:
        runs = _runs(codes.astype(jnp.uint32), WORD // bits)
        return (runs << shift[: WORD // bits]).sum(-1, jnp.uint32)
    runs = _runs(codes.astype(jnp.uint32), WORD)
    words = jnp.zeros((*runs.shape[:-1], bits + 1), jnp.uint32)
    # XLA defines a shift by the whole word as zero, so codes that start a word spill nothing.
    words = words.at[..., word].add(runs << shift).at[..., word + 1].add(runs >> (WORD - shift))
    stream = words[..., :bits].reshape(*codes.shape[:-1], -1)
    return stream[..., : -(-codes.shape[-1] * bits // WORD)]


def unpack(words: jax.Array, bits: int, count: int) -> jax.Array:
    """Returns the first `count` codes of each stream, as uint32."""
    word, shift = _places(bits)
    if WORD % bits == 0:  # No code spans two words, so nothing is gathered.
        codes = words[..., None] >> jax.lax.expand_dims(shift[: WORD // bits], range(words.ndim))
    else:
        runs = _runs(words, bits)
        spilled = runs[..., np.minimum(word + 1, bits - 1)] << (WORD - shift)
        codes = (runs[..., word] >> shift) | spilled
    return (codes & np.uint32((1 << bits) - 1)).reshape(*words.shape[:-1], -1)[..., :count]
