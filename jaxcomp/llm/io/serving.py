"""What servers need of a checkpoint, such as fused layers alike and groups that split evenly."""

import dataclasses
from collections.abc import Collection, Mapping

from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.spelling import option

# Those that its Marlin kernel takes, beside a scale per channel.
GROUP_SIZES = 128, 64, 32
_DEVICES = 1, 2, 4, 8
# Groups are not made smaller for a split that leaves each device less of the MLP than this.
_LEAST_SHARE = 2048


def partners(spec: Spec, layers: Collection[str]) -> set[str]:
    """The other layers that vLLM fuses with these."""
    fused = (
        {spec.prefix(number) + name for name in group}
        for number, block in enumerate(spec.blocks)
        for group in block.fused()
    )
    return {name for group in fused if not group.isdisjoint(layers) for name in group} - {*layers}


def warn(spec: Spec, formats: Mapping[str, Format]) -> None:
    warn_of_experts(spec, formats)


def warn_of_experts(spec: Spec, formats: Mapping[str, Format]) -> None:
    """Says what transformers will make of packed experts, unless it simply loads them."""
    layers = spec.layers()
    if not (
        packed := {
            scheme for name, scheme in formats.items() if name in layers and layers[name].experts
        }
    ):
        return
    if spec.twin is not None:
        LOG.info(
            "The result is the same function as a %s, whose packed experts transformers reads.",
            spec.twin.config["model_type"],
        )
    elif any(block.experts.is_fused for block in spec.blocks if block.experts):
        LOG.warning(
            "transformers does not read this family's packed experts, and would draw them at "
            "random. First register a converter there, as jaxcomp's docs/families.md shows."
        )
    if any(not ((x.symmetric and x.inputs is None) or x.grid.floating) for x in packed):
        LOG.warning("transformers reads packed experts only in w4a16, w8a16 and the fp8 schemes.")


def with_group_size(
    recipe: Recipe, spec: Spec, inputs: Mapping[str, int], splittable: bool = True
) -> Recipe:
    """Checks the group size, or chooses the largest that splits over as many devices as any."""
    if not recipe.takes_group_size:
        return recipe
    counts = [
        count
        for count in _DEVICES
        if all(
            block.splits(count) and (count == 1 or block.mlp.width // count >= _LEAST_SHARE)
            for block in spec.blocks
        )
    ]
    # Tensor parallelism splits these layers by their inputs, and so by their groups.
    split = {
        spec.prefix(number) + name
        for number, block in enumerate(spec.blocks)
        for name in block.row_parallel()
    }
    widths = {n for name, n in inputs.items() if name in split}

    def devices(size: int) -> int:
        return max(count for count in counts if all(n % (count * size) == 0 for n in widths))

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
    recipe = recipe.for_layers(inputs)
    assert isinstance(recipe.group_size, int)
    if recipe.group_size not in GROUP_SIZES:
        LOG.warning("vLLM's Marlin kernel takes groups of 32, 64 or 128, or a channel.")
    elif (most := devices(recipe.group_size)) < counts[-1]:
        LOG.info(
            "vLLM's tensor-parallel size can be at most %s. %s would allow %s.",
            most,
            option("group_size", "channel"),
            counts[-1],
        )
    return recipe
