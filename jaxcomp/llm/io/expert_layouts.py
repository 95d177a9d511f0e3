"""Moves experts between the stacks that jaxcomp works on and the layouts of checkpoints.

A stack is named as in "mlp.experts.up_proj.weight". A checkpoint has either a tensor for each
expert, such as "mlp.experts.3.up_proj.weight", or a `Fused` layout.
"""

import collections
import re
from collections.abc import Collection, Mapping

import numpy as np

from jaxcomp.llm.io.derived import Derived, Lazy, by_member, member_of
from jaxcomp.llm.models.experts import Experts, Fused

_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.+)")


def of_expert(layer: str, expert: object) -> str:
    """The name of one expert's layer, given its stack's."""
    parent, _, own = layer.rpartition(".")
    return f"{parent}.{expert}.{own}"


def stacked(tensors: Mapping[str, Lazy], stacks: Mapping[str, int]) -> dict[str, Lazy]:
    """Joins the tensors of single experts, given the number of experts in each stacked layer."""
    result, members = {}, collections.defaultdict[str, dict[int, Lazy]](dict)
    for name, tensor in tensors.items():
        match = _ONE_EXPERT.fullmatch(name)
        if match and (stack := f"{match[1]}.{match[3]}").rpartition(".")[0] in stacks:
            members[stack][int(match[2])] = tensor
        else:
            result[name] = tensor
    for stack, found in members.items():
        layer, _, kind = stack.rpartition(".")
        if odd := found.keys() ^ range(stacks[layer]):
            state = "missing" if min(odd) < stacks[layer] else "one expert too many"
            raise ValueError(f"{of_expert(layer, min(odd))}.{kind} is {state}.")
        if len({(each.shape, each.dtype) for each in found.values()}) > 1:
            raise ValueError(f"The experts differ in the shape or dtype of {stack}.")
        result[stack] = _stack(found)
    return result


def _stack(members: Mapping[int, Lazy]) -> Derived:
    shape, nbytes = (len(members), *members[0].shape), sum(x.nbytes for x in members.values())
    return by_member(shape, members[0].dtype, nbytes, lambda index: members[index].read())


def unfused(tensors: Mapping[str, Lazy], prefix: str, experts: Experts) -> dict[str, Lazy]:
    """Returns the stacks in those of a block's tensors that `fused_names` lists."""
    mlp, result = experts.routed, dict[str, Lazy]()
    for layout in experts.fused:
        shape = mlp.down.experts, *_oriented(layout, mlp.down.shape[1:])
        if (down := tensors.get(prefix + layout.down)) is None or down.shape != shape:
            continue
        for kind, suffix in {"weight": "", "bias": "_bias"}.items():
            gate_up, down = (tensors.get(prefix + name + suffix) for name in layout[:2])
            for layer, tensor, half in (
                (mlp.gate, gate_up, 0),
                (mlp.up, gate_up, 1),
                (mlp.down, down, None),
            ):
                if tensor is not None:
                    result[f"{prefix}{layer.name}.{kind}"] = part(layout, tensor, half)
        break
    return result


def fused_names(prefix: str, experts: Experts) -> set[str]:
    names = (name for layout in experts.fused for name in layout[:2])
    return {prefix + name + suffix for name in names for suffix in ("", "_bias")}


def _oriented(layout: Fused, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[::-1] if layout.transposed else shape


def _half(layout: Fused, rows: int, half: int | None) -> slice:
    if half is None:
        return np.s_[:]
    return (
        np.s_[half::2] if layout.interleaved else np.s_[half * rows // 2 : (half + 1) * rows // 2]
    )


def part(layout: Fused, tensor: Lazy, half: int | None) -> Derived:
    """The gate's half of a fused tensor, the other half, or with None all of it."""
    rows, *others = _oriented(layout, tensor.shape[1:])
    kept = _half(layout, rows, half)

    def member(index: int) -> np.ndarray:
        matrix = member_of(tensor, index)
        return (matrix.T if layout.transposed else matrix)[kept]

    shape = tensor.shape[0], len(range(rows)[kept]), *others
    return by_member(shape, tensor.dtype, tensor.nbytes * shape[1] // rows, member)


def split(tensors: Mapping[str, np.ndarray], stacks: Collection[str]) -> dict[str, np.ndarray]:
    """Gives each expert of these layers its own tensors."""
    result: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition(".")
        if layer in stacks:
            result |= {f"{of_expert(layer, i)}.{kind}": own for i, own in enumerate(tensor)}
        else:
            result[name] = tensor
    return result


def fused(
    tensors: Mapping[str, np.ndarray], experts: Experts, layout: Fused
) -> dict[str, np.ndarray]:
    """Puts a block's float experts in one of their layouts."""
    mlp, result = experts.routed, dict(tensors)
    for kind, suffix in {"weight": "", "bias": "_bias"}.items():
        if f"{mlp.down.name}.{kind}" in result:
            gate, up, down = (result.pop(f"{x.name}.{kind}") for x in (mlp.gate, mlp.up, mlp.down))
            both = np.stack([gate, up], 1 + layout.interleaved)
            both = both.reshape(len(gate), -1, *gate.shape[2:])
            for name, stack in zip(layout[:2], (both, down), strict=True):
                result[name + suffix] = stack.swapaxes(1, -1) if layout.transposed else stack
    return result


def gathered(tensors: Mapping[str, Lazy], blocks: Mapping[str, Experts]) -> dict[str, Lazy]:
    """Returns the tensors with experts of any layout as stacks, given those of each prefix."""
    stacks = {
        prefix + layer.name: layer.experts
        for prefix, experts in blocks.items()
        for group in experts.routed.readers()
        for layer in group
    }
    result = stacked(tensors, stacks)
    for prefix, experts in blocks.items():
        names = fused_names(prefix, experts) & result.keys()
        if not (found := unfused(result, prefix, experts)) and names:
            raise ValueError(
                f"{min(names)} and the tensors beside it do not have the experts' shape."
            )
        if twice := found.keys() & result.keys():
            raise ValueError(f"{min(twice)} is stored both fused and for each expert.")
        for name in names:
            del result[name]
        result |= found
    return result
