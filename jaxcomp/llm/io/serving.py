"""What servers need of a checkpoint, such as fused layers alike and groups that split evenly."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from jaxcomp.llm.io import packed_layouts
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.spelling import option

# Those that its Marlin kernel takes, beside a scale per channel.
GROUP_SIZES = 128, 64, 32
_DEVICES = 2, 4, 8
# Groups are not made smaller for a split that leaves each device less of the MLP than this.
_LEAST_SHARE = 2048
# It looks tokens up only among codes that do not straddle words.
EMBEDDING_BITS = 2, 4, 8
# The families whose embedding, or head, it builds without the quantization_config.
_FLOAT_HEAD = ("gemma2", "gpt_oss")
_FLOAT_EMBEDDING = *_FLOAT_HEAD, "granitemoe", "mixtral", "qwen3_5_text", "qwen3_5_moe_text"


def float_tables(spec: Spec) -> list[str]:
    """Of the embedding and the head, those that vLLM builds only as float in this family."""
    names = spec.names
    found = {names.embedding: _FLOAT_EMBEDDING, names.head: _FLOAT_HEAD}
    return [name for name in spec.tables() if spec.family in found[name]]


def warn(spec: Spec, formats: Mapping[str, Format]) -> None:
    """Says what vLLM 0.36 or transformers 5.27 would not load, or would compute otherwise."""
    layers = spec.layers()
    experts = {formats[name] for name in formats if name in layers and layers[name].experts}
    if experts and spec.twin is not None:
        LOG.info(
            "The result is the same function as a %s, whose packed experts transformers reads.",
            spec.twin.config["model_type"],
        )
    if spec.has_cache_scales and spec.family.startswith("gemma4"):
        LOG.warning("transformers does not load a Gemma 4 with scales for its key-value cache.")
    _tell_of_groups(spec, formats)
    for message in (
        *_of_experts(spec, experts),
        *_of_tables(spec, formats),
        *_of_blocks(spec, formats),
    ):
        LOG.warning("%s", message)


def _of_experts(spec: Spec, schemes: Collection[Format]) -> Iterator[str]:
    is_fused = any(block.experts.is_fused for block in spec.blocks if block.experts)
    if schemes and is_fused and spec.twin is None:
        yield (
            "transformers does not read this family's packed experts, and would draw them at "
            "random. First register a converter there, as jaxcomp's docs/families.md shows."
        )
    layouts = {(packed_layouts.of(x).name, x) for x in schemes}
    if any(name == "nvfp4-pack-quantized" for name, _ in layouts):
        yield "transformers drops the global scale of NVFP4 experts, and so gives wrong logits."
    if any(name == "int-quantized" or not x.symmetric or x.block_rows > 1 for name, x in layouts):
        yield "transformers does not read experts with zero points, or in w8a8 or fp8-block."
    if len(schemes) > 1:
        yield "transformers takes all blocks' experts to have one format, and these have several."
    if any(name == "pack-quantized" and x.inputs for name, x in layouts):
        yield "vLLM does not read packed integer experts that round their inputs, as in w4a8."


def _of_tables(spec: Spec, formats: Mapping[str, Format]) -> Iterator[str]:
    for name in filter(formats.__contains__, float_tables(spec)):
        yield f"vLLM cannot load this: in a {spec.family}, it reads {name} only as float."
    if (scheme := formats.get(spec.names.embedding)) is None:
        return
    yield "transformers does not load a packed embedding. jaxcomp and vLLM have code for one."
    if scheme.grid.bits not in EMBEDDING_BITS or not scheme.symmetric:
        yield "vLLM cannot load this: its packed embeddings are symmetric, in 2, 4 or 8 bits."
    if spec.tied and scheme.grid.bits >= 8:
        yield (
            "A tied embedding is stored twice when it is packed, once as the head, so at 8 bits "
            "it is no smaller than in 16."
        )


def _of_blocks(spec: Spec, formats: Mapping[str, Format]) -> Iterator[str]:
    """In a fused layer, no square of FP8 weights may lie in two of its parts."""
    for number, block in enumerate(spec.blocks):
        layers = block.layers()
        for name in (name for group in block.fused() for name in group[:-1]):
            scheme, outputs = formats.get(spec.prefix(number) + name), layers[name].outputs
            if scheme is not None and outputs % scheme.block_rows:
                yield (
                    f"vLLM cannot load this: it fuses {name} with the next layer, and blocks of "
                    f"{scheme.block_rows} do not divide its {outputs} outputs. Use fp8-dynamic."
                )
                return


def _most_devices(spec: Spec, blocks: Mapping[str, tuple[int, int]]) -> int:
    """The widest tensor parallelism that cuts no group, given layers' inputs and group sizes."""
    split = {
        blocks.get(spec.prefix(number) + name, (0, 1))
        for number, block in enumerate(spec.blocks)
        for name in block.row_parallel()
    }
    counts = [
        count
        for count in _DEVICES
        if all(x.splits(count) and x.mlp.width // count >= _LEAST_SHARE for x in spec.blocks)
        and all(inputs % (count * size) == 0 for inputs, size in split)
    ]
    return max(counts, default=1)


def _tell_of_groups(spec: Spec, formats: Mapping[str, Format]) -> None:
    layers = spec.layers()
    grouped = {name: x for name, x in formats.items() if name in layers and x.group_size}
    most = _most_devices(
        spec, {name: (layers[name].inputs, x.block) for name, x in grouped.items()}
    )
    if any(not x.grid.floating and x.block not in GROUP_SIZES for x in grouped.values()):
        LOG.warning("vLLM's Marlin kernel takes groups of 32, 64 or 128, or a channel.")
    elif most < (free := _most_devices(spec, {})):
        LOG.info(
            "vLLM's tensor-parallel size can be at most %s. A scale per channel would allow %s.",
            most,
            free,
        )


def with_group_size(
    recipe: Recipe, spec: Spec, inputs: Mapping[str, int], splittable: bool = True
) -> Recipe:
    """Checks the group size, or chooses the largest that splits over as many devices as any."""
    if not recipe.takes_group_size:
        return recipe

    def devices(size: int) -> int:
        return _most_devices(spec, {name: (n, size) for name, n in inputs.items()})

    if recipe.group_size is None:
        fitting = [size for size in GROUP_SIZES if all(n % size == 0 for n in inputs.values())]
        if not fitting:
            name = next(name for name, n in inputs.items() if n % GROUP_SIZES[-1])
            raise ValueError(
                f"None of the group sizes 128, 64 and 32 divides {name} ({inputs[name]} inputs). "
                f"Pass {option('group_size', 'channel')} for one scale per output, or "
                f"{option('ignore')} such layers."
            )
        size = max(fitting, key=devices) if splittable else fitting[0]
        why = f" when vLLM splits it over {devices(size)} GPUs" * (size != fitting[0])
        LOG.info("Using groups of %s, the largest size that divides every layer%s.", size, why)
        recipe = dataclasses.replace(recipe, group_size=size)
    return recipe.for_layers(inputs)
