"""The metadata and tensors that make llama.cpp turn queries and keys by the model's own angles.

A config only suggests the keys. They count if the angles that they give are those of the `Spec`.
"""

import math

import numpy as np

from jaxcomp.llm.io.gguf.hyperparameters import Keys, Model, require
from jaxcomp.llm.models import rope
from jaxcomp.llm.models.config import FULL, Json
from jaxcomp.llm.models.rope import Rope

_TYPE, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_MAGNITUDE, _TRAINED = "rope.scaling.attn_factor", "rope.scaling.original_context_length"
# What slows a pair that does not turn at all.
_STILL = 1e30


def _settings(model: Model) -> Json:
    """Those of full attention, with the base and the trained context filled in."""
    raw = model.config.raw
    given, scaling = raw.get("rope_parameters") or {}, raw.get("rope_scaling") or {}
    by_type = any(isinstance(value, dict) for value in given.values())
    own = {**(given.get(FULL) or {}), **scaling} if by_type else dict(scaling or given)
    key = "original_max_position_embeddings"
    trained = int(raw.get(key) or own.get(key) or model.context)
    return own | {
        "rope_theta": float(own.get("rope_theta") or raw.get("rope_theta") or 10_000),
        "factor": float(own.get("factor") or model.context / trained),
        key: trained,
    }


def _plain(base: float, pairs: int) -> np.ndarray:
    return base ** -(np.arange(pairs) / pairs)


def _yarn(base: float, pairs: int, factor: float, trained: int) -> np.ndarray:
    """llama.cpp's ramp goes from 32 turns to 1, and always starts and ends at a whole pair."""
    first, last = pairs * np.log(trained / (2 * np.pi * np.array([32, 1]))) / math.log(base)
    first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)
    return _plain(base, pairs) * (1 - slowed + slowed / factor)


def _gives(angles: np.ndarray, own: Rope) -> bool:
    return own.long is None and np.allclose(angles, own.short, rtol=1e-6, atol=0)


def _slowing(plain: np.ndarray, angles: tuple[float, ...]) -> np.ndarray:
    return (plain / np.maximum(angles, plain / _STILL)).astype(np.float32)


def _main(model: Model) -> Rope:
    """That of full attention or, without any, of the sliding blocks."""
    turning = [each for each in model.attentions if each.rope is not None]
    ropes = {each.rope for each in turning if each.softmax.window is None}
    require(len(ropes) <= 1, "has one RoPE for all blocks without a window")
    return ropes.pop() if ropes else turning[0].rope


def _base(model: Model) -> tuple[Rope, np.ndarray, Keys]:
    own, base = _main(model), _settings(model)["rope_theta"]
    keys: Keys = {"rope.freq_base": base, "rope.dimension_count": 2 * len(own.short)}
    return own, _plain(base, len(own.short)), keys


def _by_keys(model: Model, loosely: bool = False) -> Keys | None:
    """Dynamic scaling starts only past the context, so it needs none."""
    (own, plain, keys), given = _base(model), _settings(model)
    factor, trained = given["factor"], given["original_max_position_embeddings"]
    if own.magnitude == 1 and _gives(plain, own):
        return keys
    if own.magnitude == 1 and _gives(plain / factor, own):
        return keys | {_TYPE: "linear", _FACTOR: factor}
    if rope.kind_of(given) != "yarn" or factor < 1 or own.long is not None:
        return None
    if not _gives(_yarn(given["rope_theta"], len(plain), factor, trained), own):
        is_usual = (given.get("beta_fast") or 32, given.get("beta_slow") or 1) == (32, 1)
        if not (loosely and is_usual):
            return None
        model.cautions.append(
            "llama.cpp rounds the ends of YaRN's ramp, which this model does not. Its logits "
            "differ a little for that, as with any GGUF of the model."
        )
    magnitude = own.magnitude / (1 + math.log(factor) / 10)  # llama.cpp applies the usual one.
    return keys | {_TYPE: "yarn", _FACTOR: factor, _TRAINED: trained, _MAGNITUDE: magnitude}


def _refusal(model: Model) -> str:
    return f"cannot give the angles of this {rope.kind_of(_settings(model))} RoPE"


def scaled(model: Model, loosely: bool = False) -> Keys:
    """For a graph that has linear scaling and YaRN, and reads no factors from a tensor."""
    keys = _by_keys(model, loosely)
    require(keys, _refusal(model))
    return keys or {}


def nearly_scaled(model: Model) -> Keys:
    """The same, for a family whose every published model has a ramp that llama.cpp lacks."""
    return scaled(model, loosely=True)


def long_or_scaled(model: Model) -> Keys:
    """For one that also has LongRoPE's two tensors."""
    own, plain, keys = _base(model)
    if own.long is None or own.limit is None:
        return scaled(model)
    return keys | {
        _TYPE: "longrope",
        _TRAINED: int(own.limit),
        _MAGNITUDE: float(own.magnitude),
        "rope_factors_long.weight": _slowing(plain, own.long),
        "rope_factors_short.weight": _slowing(plain, own.short),
    }


def _by_factors(model: Model) -> Keys:
    own, plain, keys = _base(model)
    require(own.long is None, _refusal(model))
    magnitude: Keys = {} if own.magnitude == 1 else {_MAGNITUDE: float(own.magnitude)}
    return keys | magnitude | {"rope_freqs.weight": _slowing(plain, own.short)}


def any_angles(model: Model) -> Keys:
    """For one that can also slow each pair by a factor of its own."""
    if _main(model).long is not None:
        return long_or_scaled(model)
    return _by_keys(model) or _by_factors(model)


def _with_local(model: Model, keys: Keys) -> Keys:
    """Adds the sliding blocks' base. They take no scaling, but would take the magnitude."""
    for own in {each.rope for each in model.attentions if each.softmax.window}:
        pairs = len(own.short)
        base = own.short[-1] ** (-pairs / max(pairs - 1, 1)) if own.short[-1] else 1
        is_plain = own.magnitude == 1 and _gives(_plain(base, pairs), own)
        require(is_plain, "does not scale the RoPE of sliding blocks")
        magnitude = keys.get(_MAGNITUDE, 1.0)
        is_usual = isinstance(magnitude, float) and math.isclose(magnitude, 1, rel_tol=1e-4)
        require(is_usual, "has no attention_factor for the blocks of full attention alone")
        keys = keys | {"rope.freq_base_swa": float(base), "rope.dimension_count_swa": 2 * pairs}
    return keys


def gemma3(model: Model) -> Keys:
    return _with_local(model, scaled(model))


def gemma4(model: Model) -> Keys:
    return _with_local(model, _by_factors(model))


def olmo(model: Model) -> Keys:
    keys = gemma3(model)
    base = keys["rope.freq_base"]
    is_shared = np.allclose(keys.get("rope.freq_base_swa", base), base, rtol=1e-6)
    require(is_shared, "has one rope_theta for all blocks")
    return keys


def sectioned(model: Model) -> Keys:
    """Interleaved M-RoPE. With equal sections every pair turns with a text's positions."""
    pairs = len(_main(model).short)
    sections = [len(range(axis, pairs, 3)) for axis in range(3)]
    return scaled(model) | {"rope.dimension_sections": [*sections, 0]}


def deepseek(model: Model) -> Keys:
    """Its graph multiplies whole heads by the magnitude, and by a second factor of YaRN's kind."""
    keys, magnitude = scaled(model), _main(model).magnitude
    require(keys.get(_TYPE) != "linear", _refusal(model))
    if math.isclose(whole := rope.sharpening(model.config), magnitude):
        return keys
    factor = _settings(model)["factor"]
    require(_TYPE in keys and factor > 1, _refusal(model))
    multiplier = (whole / magnitude - 1) / math.log(factor)
    return keys | {_MAGNITUDE: float(magnitude), "rope.scaling.yarn_log_multiplier": multiplier}
