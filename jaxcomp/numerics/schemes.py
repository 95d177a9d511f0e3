"""The named schemes, as plain data. It needs no JAX, so the command can list them at once."""

import re
from typing import Literal, NamedTuple

from jaxcomp.spelling import option


class Scheme(NamedTuple):
    """The fields of a `Format`, with its grid and its class by name.

    Attributes:
      fallback: the nearest scheme with a smaller block, for a width that does not fit.
    """

    grid: str
    scales: Literal["group", "channel", "tensor"]
    inputs: Literal["token", "group", "tensor"] | None = None
    symmetric: bool = True
    group_size: int | None = None
    kind: Literal["plain", "square", "nvfp4", "mxfp4", "gguf"] = "plain"
    scale_bits: int | None = None
    fallback: str | None = None


def _gguf(
    grid: str,
    size: int = 32,
    scale_bits: int | None = None,
    fallback: str | None = None,
    *,
    minimum: bool = False,
) -> Scheme:
    return Scheme(grid, "group", None, not minimum, size, "gguf", scale_bits, fallback)


TABLE = {
    "w2a16": Scheme("int2", "group"),
    "w3a16": Scheme("int3", "group"),
    "w4a16": Scheme("int4", "group"),
    "w4a16-asym": Scheme("int4", "group", symmetric=False),
    "w5a16": Scheme("int5", "group"),
    "w6a16": Scheme("int6", "group"),
    "w8a16": Scheme("int8", "group"),
    "w4a8": Scheme("int4", "group", "token"),
    "w8a8": Scheme("int8", "channel", "token"),
    "fp8": Scheme("fp8", "tensor", "tensor"),
    "fp8-dynamic": Scheme("fp8", "channel", "token"),
    "fp8-block": Scheme("fp8", "group", "group", True, 128, "square", fallback="fp8-dynamic"),
    "nvfp4": Scheme("fp4", "group", "group", True, 16, "nvfp4", fallback="w4a16"),
    "nvfp4a16": Scheme("fp4", "group", None, True, 16, "nvfp4", fallback="w4a16"),
    "mxfp4": Scheme("fp4", "group", "group", True, 32, "mxfp4", fallback="nvfp4"),
    "mxfp4a16": Scheme("fp4", "group", None, True, 32, "mxfp4", fallback="nvfp4a16"),
    "q4_0": _gguf("int4"),
    "q4_1": _gguf("int4", minimum=True),
    "q5_0": _gguf("int5"),
    "q5_1": _gguf("int5", minimum=True),
    "q8_0": _gguf("int8"),
    "q2_k": _gguf("int2", 16, 4, "iq4_nl", minimum=True),
    "q3_k": _gguf("int3", 16, 6, "iq4_nl"),
    "q4_k": _gguf("int4", 32, 6, "iq4_nl", minimum=True),
    "q5_k": _gguf("int5", 32, 6, "q5_0", minimum=True),
    "q6_k": _gguf("int6", 16, 8, "q8_0"),
    "iq4_nl": _gguf("iq4"),
    "iq4_xs": _gguf("iq4", 32, 6, "iq4_nl"),
}


def spelled(name: object, known: tuple[str, ...] = (*TABLE,)) -> str:
    """Returns the known name that other tools write as, say, FP8_DYNAMIC, or else this one."""
    plain = str(name).strip().lower().replace("_", "-")
    return next((each for each in known if each.replace("_", "-") == plain), str(name))


def unknown(name: object) -> str:
    """Says what to ask for in place of a name that is no scheme."""
    plain, advice = str(name).strip().lower(), f"Choose from {', '.join(TABLE)}."
    if mixture := re.fullmatch(r"(q[2-6]_k)_x?[sml]", plain):
        advice = (
            f"That is a mixture of llama-quantize's. Choose {mixture[1]} for all layers, or let "
            f"{option('size')} mix them, with {option('format', 'gguf')}."
        )
    elif re.fullmatch(r"(b?f|fp|b?float)(16|32)|float|none", plain):
        advice = f"To leave a language model's layers float, name them in {option('ignore')}."
    elif spelled(plain.partition(":")[0]) in TABLE:
        advice = f"Pass the group size as {option('group_size')}."
    return f"Unknown scheme {name!r}. {advice}"


def output_of(name: str) -> str:
    """The kind of file that stores a scheme."""
    return "gguf" if name in TABLE and TABLE[name].kind == "gguf" else "compressed-tensors"
