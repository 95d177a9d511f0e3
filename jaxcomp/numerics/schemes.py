"""The named schemes, as plain data. It needs no JAX, so the command can list them at once."""

from typing import Literal, NamedTuple


class Scheme(NamedTuple):
    """The fields of a `Format`, with its grid by name."""

    grid: Literal["int4", "int8", "fp8"]
    scales: Literal["group", "channel", "tensor"]
    inputs: Literal["token", "tensor"] | None = None
    symmetric: bool = True


TABLE = {
    "w4a16": Scheme("int4", "group"),
    "w4a16-asym": Scheme("int4", "group", symmetric=False),
    "w8a16": Scheme("int8", "group"),
    "w8a8": Scheme("int8", "channel", "token"),
    "fp8": Scheme("fp8", "tensor", "tensor"),
    "fp8-dynamic": Scheme("fp8", "channel", "token"),
}
