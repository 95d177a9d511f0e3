"""The rotary position embeddings that a config.json can ask for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.config import FULL, Config, Json, number

# The keys of a config's RoPE settings. Those of M-RoPE change nothing for text.
_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
    *("original_max_position_embeddings", "max_position_embeddings", "finetuned", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "mrope_section", "mrope_interleaved"),
}


class Rope(NamedTuple):
    """The angle per position, for each pair of a head's dimensions.

    Attributes:
      short: the angles, for sequences of up to `limit` tokens if there is a limit.
      long: those for longer sequences.
      growth: dynamic NTK's factor, by which the base grows with sequences past `limit`.
      magnitude: what queries and keys are both multiplied by.
      interleaved: whether neighbouring dimensions are a pair, and not i and i + the pairs.
    """

    short: tuple[float, ...]
    long: tuple[float, ...] | None = None
    limit: float | None = None
    growth: float | None = None
    magnitude: float = 1.0
    interleaved: bool = False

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
        """Turns [batch, positions, heads, head size]. Dimensions after the last pair stay."""
        angles = positions[:, None, None].astype(jnp.float32) * self.frequencies(positions)
        waves = [self.magnitude * wave(angles) for wave in (jnp.cos, jnp.sin)]
        # Without the barrier, XLA computes each sine again for every head of every sequence.
        cos, sin = jax.lax.optimization_barrier(waves)
        if (size := 2 * len(self.short)) < x.shape[-1]:
            x, *rest = jnp.split(x, [size], -1)
        else:
            rest = []
        a, b = (x[..., ::2], x[..., 1::2]) if self.interleaved else jnp.split(x, 2, -1)
        return jnp.concat([a * cos - b * sin, b * cos + a * sin, *rest], axis=-1).astype(x.dtype)


def settings(config: Config) -> Json:
    """A config's RoPE settings, under either of their names."""
    given = config.raw.get("rope_scaling") or config.raw.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"Only one set of RoPE settings for all layers is supported, not {given}.")
    return given


def kind_of(given: Json) -> object:
    return given.get("rope_type") or given.get("type") or "default"


def of_layer_type(config: Config, kind: str, theta: float | None = None) -> Config:
    """For a family with settings for each layer type, a config that has only those of one.

    `rope_scaling` is that of full attention, and `theta` serves if the settings have none.
    """
    by_type, scaling = config.raw.get("rope_parameters") or {}, config.raw.get("rope_scaling")
    if not isinstance(by_type, dict) or not all(
        isinstance(x or {}, dict) for x in by_type.values()
    ):
        raise ValueError("config.json must give rope_parameters for each layer type.")
    own = {**(by_type.get(kind) or {}), **(settings(config) if scaling and kind == FULL else {})}
    own["rope_theta"] = number(own, "rope_theta", theta)
    return config.replace(rope_scaling=None, rope_parameters=own)


def sharpening(config: Config) -> float:
    """The factor of YaRN's `mscale_all_dim`, for a family that applies it to whole heads."""
    given = settings(config)
    if kind_of(given) == "default" or not given.get("mscale_all_dim"):
        return 1
    return 1 + number(given, "mscale_all_dim") * math.log(max(number(given, "factor"), 1)) / 10


def parse(config: Config, head_size: int) -> Rope:
    raw, given = config.raw, dict(settings(config))
    if not isinstance(kind := kind_of(given), str) or kind not in _KINDS:
        raise ValueError(f"The RoPE type {kind!r} is not supported, only {', '.join(_KINDS)}.")
    if unknown := {key for key, value in given.items() if value is not None} - _KEYS:
        raise ValueError(f"The RoPE setting {min(unknown)} in config.json is not supported.")
    partial = "partial_rotary_factor"
    share, size = number(given, partial, number(raw, partial, 1)), head_size
    if share != 1 and kind != "proportional":
        # In a family that has no default for it, transformers ignores it or fails.
        size = int(head_size * share) if partial in config.known else 0
        if not 0 < size <= head_size or size % 2:
            raise ValueError(f"config.json sets {partial} to {share!r}, and not to 1.")
    key, context = "original_max_position_embeddings", raw["max_position_embeddings"]
    theta = number(given, "rope_theta", number(raw, "rope_theta", 10_000))
    given |= {
        "rope_theta": theta,
        partial: share,
        "max_position_embeddings": context,
        key: raw.get(key) or given.get(key) or context,
    }
    return _KINDS[kind](float(theta) ** -(np.arange(0, size, 2) / size), given)


def _floats(array: np.ndarray) -> tuple[float, ...]:
    return tuple(array.tolist())


def _trained(given: Json) -> float:
    return number(given, "original_max_position_embeddings")


def _factor(given: Json) -> float:
    implied = number(given, "max_position_embeddings") / _trained(given)
    return number(given, "factor", implied)


def _blend(plain: np.ndarray, factor: float, kept: np.ndarray) -> tuple[float, ...]:
    return _floats(kept * plain + (1 - kept) * (plain / factor))


def _llama3(plain: np.ndarray, given: Json) -> Rope:
    ramp = [number(given, f"{end}_freq_factor") for end in ("low", "high")]
    kept = np.interp(_trained(given) * plain / (2 * np.pi), ramp, [0, 1])
    return Rope(_blend(plain, number(given, "factor"), kept))


def _yarn(plain: np.ndarray, given: Json) -> Rope:
    """arXiv 2309.00071. The pairs that turn few times within the trained context are slowed."""
    factor, pairs = _factor(given), len(plain)
    turns = np.array([given.get("beta_fast") or 32, given.get("beta_slow") or 1], float)
    periods = _trained(given) / (2 * np.pi * turns)
    first, last = pairs * np.log(periods) / math.log(given["rope_theta"])
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    weights = [given.get(key) for key in ("mscale", "mscale_all_dim")]
    above, below = 1 + math.log(max(factor, 1)) / 10 * np.array(weights if all(weights) else [1, 0])
    magnitude = number(given, "attention_factor", float(above / below))
    return Rope(_blend(plain, factor, kept), magnitude=magnitude)


def _longrope(plain: np.ndarray, given: Json) -> Rope:
    """arXiv 2402.13753."""

    def slowed(key: str) -> tuple[float, ...]:
        if not isinstance(factors := given.get(key), list) or len(factors) != len(plain):
            raise ValueError(f"config.json must give {key} as a list of {len(plain)} numbers.")
        return _floats(plain / np.array(factors, float))

    usual = math.sqrt(1 + math.log(max(_factor(given), 1), _trained(given)))
    magnitude = number(given, "attention_factor", usual)
    return Rope(slowed("short_factor"), slowed("long_factor"), _trained(given), None, magnitude)


def _dynamic(plain: np.ndarray, given: Json) -> Rope:
    limit = number(given, "max_position_embeddings")
    return Rope(_floats(plain), limit=limit, growth=number(given, "factor"))


def _proportional(plain: np.ndarray, given: Json) -> Rope:
    turning = np.arange(len(plain)) < int(number(given, "partial_rotary_factor", 1) * len(plain))
    return Rope(_floats(turning * plain / number(given, "factor", 1)))


_KINDS: dict[str, Callable[[np.ndarray, Json], Rope]] = {
    "default": lambda plain, _: Rope(_floats(plain)),
    "linear": lambda plain, given: Rope(_floats(plain / number(given, "factor"))),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": _dynamic,
    "proportional": _proportional,
}
