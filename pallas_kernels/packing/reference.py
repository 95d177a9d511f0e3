"""The definition of bit packing.

The last axis becomes one little-endian stream of bits in uint32 words: code i takes bits i * b to
(i + 1) * b - 1, so 32 codes fill b words. Codes are unsigned, and spare bits are zero.
"""

import jax
import jax.numpy as jnp
import numpy as np

WORD = 32
# A CPU vectorizes a sum over a run's words only in streams this short. Longer ones gather them.
_SHORT = 128


def _runs(x: jax.Array, length: int) -> jax.Array:
    """Pads the last axis with zeros, and cuts it into runs of `length`."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % length)])
    return padded.reshape(*x.shape[:-1], -1, length)


def _shifts(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """For each word and code of a run, how far the code moves up or down to its place in the word.

    XLA defines a shift by the whole word as zero, so that stands for no part in it.
    """
    if not 1 <= bits < WORD:
        raise ValueError(f"Codes take 1 to {WORD - 1} bits, not {bits}.")
    start = np.arange(WORD) * bits - np.arange(bits)[:, None] * WORD
    up = np.where((start >= 0) & (start < WORD), start, WORD)
    down = np.where((start < 0) & (start > -bits), -start, WORD)
    return up.astype(np.uint32), down.astype(np.uint32)


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Packs [..., n] codes below 2 ** bits into [..., ceil(n * bits / 32)] words."""
    up, down = _shifts(bits)
    if WORD % bits == 0:
        runs = _runs(codes.astype(jnp.uint32), WORD // bits)
        return (runs << up[0, : WORD // bits]).sum(-1, jnp.uint32)
    # Slices, because a scatter is several times slower on a CPU.
    each = jnp.unstack(_runs(codes.astype(jnp.uint32), WORD), axis=-1)
    words = [
        sum(each[i] << by for i, by in enumerate(ups) if by < WORD)
        + sum(each[i] >> by for i, by in enumerate(downs) if by < WORD)
        for ups, downs in zip(up, down, strict=True)
    ]
    stream = jnp.stack(words, -1).reshape(*codes.shape[:-1], -1)
    return stream[..., : -(-codes.shape[-1] * bits // WORD)]


def unpack(words: jax.Array, bits: int, count: int) -> jax.Array:
    """Returns the first `count` codes of each stream, as uint32."""
    up, down = _shifts(bits)
    if WORD % bits == 0:  # No code spans two words.
        codes = words[..., None] >> jax.lax.expand_dims(up[0, : WORD // bits], range(words.ndim))
    elif count <= _SHORT:
        runs = _runs(words, bits)[..., None]
        codes = ((runs >> up) | (runs << down)).sum(-2, jnp.uint32)
    else:
        runs = _runs(words, bits)
        codes = (runs[..., up.argmin(0)] >> up.min(0)) | (runs[..., down.argmin(0)] << down.min(0))
    return (codes & np.uint32((1 << bits) - 1)).reshape(*words.shape[:-1], -1)[..., :count]
