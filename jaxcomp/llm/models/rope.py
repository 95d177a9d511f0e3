"""The rotary position embeddings that a config.json can ask for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.config import Json, number


class Rope(NamedTuple):
    """The angle per position, for each pair of a head's dimensions.

    Attributes:
      short: the angles, for sequences of up to `limit` tokens if there is a limit.
      long: those for longer sequences.
      growth: dynamic NTK's factor, by which the base grows with sequences past `limit`.
      magnitude: what queries and keys are both multiplied by.
    """

    short: tuple[float, ...]
    long: tuple[float, ...] | None = None
    limit: float | None = None
    growth: float | None = None
    magnitude: float = 1.0

    def frequencies(self, positions: jax.Array) -> jax.Array | np.ndarray:
        """The angles for a sequence that so far ends with these positions."""
        short = np.array(self.short, np.float32)
        if self.limit is None:
            return short
        length = positions[-1] + 1
        if self.growth is None:
            return jnp.where(length > self.limit, np.array(self.long, np.float32), short)
        stretch = 1 + self.growth * jnp.maximum(length / self.limit - 1, 0)
        return short * stretch ** -np.linspace(0, 1, len(short), dtype=np.float32)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Turns [batch, positions, heads, head size]. Dimension i pairs with i + head size / 2."""
        angles = positions[:, None, None].astype(jnp.float32) * self.frequencies(positions)
        waves = [self.magnitude * wave(angles) for wave in (jnp.cos, jnp.sin)]
        # Without the barrier, XLA computes each sine again for every head of every sequence.
        cos, sin = jax.lax.optimization_barrier(waves)
        a, b = jnp.split(x, 2, -1)
        return jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def parse(raw: Json, head_size: int) -> Rope:
    """`raw` is the whole config, with its defaults."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"Only one set of RoPE settings for all layers is supported, not {given}.")
    kind = given.get("rope_type") or given.get("type") or "default"
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"The RoPE type {kind!r} is not supported, only {', '.join(_KINDS)}.")
    share = given.get("partial_rotary_factor", raw.get("partial_rotary_factor"))
    if share not in (None, 1) and kind != "proportional":
        raise ValueError(f"config.json sets partial_rotary_factor to {share!r}, and not to 1.")
    key, context = "original_max_position_embeddings", raw["max_position_embeddings"]
    theta = number(given, "rope_theta", number(raw, "rope_theta", 10_000))
    settings = given | {
        "rope_theta": theta,
        "partial_rotary_factor": share,
        "max_position_embeddings": context,
        key: raw.get(key) or given.get(key) or context,
    }
    plain = float(theta) ** -(np.arange(0, head_size, 2) / head_size)
    return _KINDS[kind](plain, settings)


def _floats(array: np.ndarray) -> tuple[float, ...]:
    return tuple(array.tolist())


def _trained(settings: Json) -> float:
    return number(settings, "original_max_position_embeddings")


def _factor(settings: Json) -> float:
    implied = number(settings, "max_position_embeddings") / _trained(settings)
    return number(settings, "factor", implied)


def _blend(plain: np.ndarray, factor: float, kept: np.ndarray) -> tuple[float, ...]:
    return _floats(kept * plain + (1 - kept) * (plain / factor))


def _llama3(plain: np.ndarray, settings: Json) -> Rope:
    ramp = [number(settings, f"{end}_freq_factor") for end in ("low", "high")]
    kept = np.interp(_trained(settings) * plain / (2 * np.pi), ramp, [0, 1])
    return Rope(_blend(plain, number(settings, "factor"), kept))


def _yarn(plain: np.ndarray, settings: Json) -> Rope:
    """arXiv 2309.00071. The pairs that turn few times within the trained context are slowed."""
    factor, pairs = _factor(settings), len(plain)
    turns = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1], float)
    periods = _trained(settings) / (2 * np.pi * turns)
    first, last = pairs * np.log(periods) / math.log(settings["rope_theta"])
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    weights = [settings.get(key) for key in ("mscale", "mscale_all_dim")]
    above, below = 1 + math.log(max(factor, 1)) / 10 * np.array(weights if all(weights) else [1, 0])
    magnitude = number(settings, "attention_factor", float(above / below))
    return Rope(_blend(plain, factor, kept), magnitude=magnitude)


def _longrope(plain: np.ndarray, settings: Json) -> Rope:
    """arXiv 2402.13753."""

    def slowed(key: str) -> tuple[float, ...]:
        if not isinstance(factors := settings.get(key), list) or len(factors) != len(plain):
            raise ValueError(f"config.json must give {key} as a list of {len(plain)} numbers.")
        return _floats(plain / np.array(factors, float))

    usual = math.sqrt(1 + math.log(max(_factor(settings), 1), _trained(settings)))
    magnitude = number(settings, "attention_factor", usual)
    return Rope(slowed("short_factor"), slowed("long_factor"), _trained(settings), None, magnitude)


def _dynamic(plain: np.ndarray, settings: Json) -> Rope:
    limit = number(settings, "max_position_embeddings")
    return Rope(_floats(plain), limit=limit, growth=number(settings, "factor"))


def _proportional(plain: np.ndarray, settings: Json) -> Rope:
    turning = np.arange(len(plain)) < int(number(settings, "partial_rotary_factor", 1) * len(plain))
    return Rope(_floats(turning * plain / number(settings, "factor", 1)))


_KINDS: dict[str, Callable[[np.ndarray, Json], Rope]] = {
    "default": lambda plain, _: Rope(_floats(plain)),
    "linear": lambda plain, settings: Rope(_floats(plain / number(settings, "factor"))),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": _dynamic,
    "proportional": _proportional,
}
