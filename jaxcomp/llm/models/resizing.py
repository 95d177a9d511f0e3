"""The smaller shapes that a config.json can express, and the config of each.

Which axes a key of the config sizes is found by doubling it, so a family only names its dimensions.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxcomp.llm.models import families, spec
from jaxcomp.llm.models.config import FULL, SLIDING, Config, Json
from jaxcomp.llm.models.dense import Shapes
from jaxcomp.llm.models.spec import Spec

_EXPERT_KEYS = "num_experts", "num_local_experts"
_BY_BLOCK = "layer_types", "no_rope_layers"

# By dimension: "mlp", "residual", "experts", "blocks", and "heads", which counts key-value heads.
Sizes = Mapping[str, int]


class Dimension(NamedTuple):
    """A size, and the axis that it sets in each tensor, counted from the last.

    A tensor is named as it is within its block or, outside the blocks, as in the parameters.
    """

    size: int
    axes: Mapping[str, int]


def _config(raw: Json) -> Config:
    text = spec.text_config(raw)
    return families.configure(families.find(text.get("model_type")), text)


def _heads(config: Config) -> tuple[int, int]:
    heads = config.count("num_attention_heads")
    return heads, config.count("num_key_value_heads", heads)


def tensors(raw: Json) -> Shapes:
    """The shape of each tensor of `Dimension.axes`. Blocks that share a name share its shape."""
    described = spec.parse(raw)
    outer = {described.parameter_name(n): shape for n, shape in described.outer_shapes().items()}
    return outer | {n: s for block in set(described.blocks) for n, s in block.shapes().items()}


def dimensions(raw: Json) -> dict[str, Dimension]:
    """Those in which this model can be made smaller."""
    config, described, found = _config(raw), spec.parse(raw), {}
    shapes, experts = tensors(raw), [x.experts for x in described.blocks if x.experts]
    sizes = {
        "mlp": lambda: config.count("intermediate_size"),
        "heads": lambda: _heads(config)[1],
        "residual": lambda: config.hidden,
        "experts": lambda: experts[0].router.layer.outputs if experts else 1,
        "blocks": lambda: config.depth,
    }
    for name in families.find(described.family).resizable:
        if name == "mlp" and not config.raw.get("intermediate_size"):
            continue
        # A vision tower writes into the residual stream.
        if (size := sizes[name]()) == 1 or (name == "residual" and "text_config" in raw):
            continue
        axes: dict[str, int] = {}
        if name != "blocks":
            for tensor, shape in tensors(resized(raw, {name: 2 * size})).items():
                pairs = enumerate(zip(shape, shapes[tensor], strict=True), -len(shape))
                axes.update((tensor, axis) for axis, (new, old) in pairs if new != old)
        if axes or name == "blocks":
            found[name] = Dimension(size, axes)
    return found


def stops(raw: Json, names: Collection[str]) -> dict[str, list[int]]:
    """The sizes, in falling order, that these dimensions can have in any combination."""
    config, known, result = _config(raw), dimensions(raw), {}
    divides = families.find(config.raw["model_type"]).heads_divide_hidden
    heads, kv_heads = _heads(config)
    for name in names:
        if name not in known:
            raise ValueError(
                f"This {config.raw['model_type']} cannot lose {name!r}. Its config can express "
                f"less of: {', '.join(known) or 'nothing'}."
            )
        sizes = range(known[name].size, 0, -1)
        if name == "heads" and divides:
            whole = heads if "residual" in names else config.hidden
            result[name] = [n for n in sizes if whole % (n * heads // kv_heads) == 0]
        elif name == "residual" and divides:
            result[name] = [n for n in sizes if n % heads == 0]
        else:
            least = config.count("num_experts_per_tok") if name == "experts" else 1
            result[name] = [n for n in sizes if n >= least]
    return result


def resized(raw: Json, sizes: Sizes, blocks: Sequence[int] | None = None) -> dict[str, object]:
    """The config.json with these sizes, and with only these blocks.

    A narrower residual stream keeps the old mean square in its norms, once their weights are
    multiplied by `norm_factor`.
    """
    config, described = _config(raw), spec.parse(raw)
    (heads, kv_heads), changes = _heads(config), dict[str, object]()
    if sizes.keys() & {"heads", "residual"}:
        changes["head_dim"] = config.count("head_dim", config.hidden // heads)
    if size := sizes.get("mlp"):
        changes["intermediate_size"] = size
    if size := sizes.get("heads"):
        changes |= {"num_key_value_heads": size, "num_attention_heads": size * heads // kv_heads}
    if size := sizes.get("residual"):
        epsilon = (config.optional("rms_norm_eps") or 1e-6) * config.hidden / size
        changes |= {"hidden_size": size, "rms_norm_eps": epsilon}
    if size := sizes.get("experts"):
        changes |= {key: size for key in _EXPERT_KEYS if config.raw.get(key)}
    if blocks is not None:
        changes["num_hidden_layers"] = len(blocks)
        lists = {key: config.raw[key] for key in _BY_BLOCK if config.raw.get(key)}
        softmaxes = (getattr(block.attention, "softmax", None) for block in described.blocks)
        kinds = [SLIDING if each and each.window else FULL for each in softmaxes]
        if len(set(kinds)) > 1:  # Otherwise the pattern would follow the new numbers.
            lists.setdefault("layer_types", kinds)
        changes |= {key: [entries[n] for n in blocks] for key, entries in lists.items()}
    if spec.text_config(raw) is raw:
        return {**raw, **changes}
    return {**raw, "text_config": raw["text_config"] | changes}


def can_keep(raw: Json, blocks: Sequence[int]) -> bool:
    """Whether a config can say what each of these blocks computes, once they are renumbered."""
    old, new = (spec.parse(each).blocks for each in (raw, resized(raw, {}, blocks)))
    # transformers cannot run a hybrid that has lost all its blocks of one kind.
    kinds = ({type(block.attention) for block in each} for each in (old, new))
    return new == tuple(old[number] for number in blocks) and next(kinds) == next(kinds)


def check(raw: Json) -> None:
    """Refuses a shape that transformers would."""
    config = _config(raw)
    heads = _heads(config)[0]
    if families.find(config.raw["model_type"]).heads_divide_hidden and config.hidden % heads:
        raise ValueError(
            f"transformers needs the {heads} heads of a {config.raw['model_type']} to divide its "
            f"width of {config.hidden}. Prune with the groups of jaxcomp.llm.find_groups."
        )


def norm_factor(old: Spec, new: Spec) -> float:
    return math.sqrt(old.hidden / new.hidden)


def residual_norms(described: Spec) -> set[str]:
    """The weights of the norms that read the residual stream, named as in `Dimension.axes`."""
    norms = (norm for block in described.blocks for norm, _ in block.branches())
    return {name for norm in (described.norm, *norms) for name in norm.shapes()}
