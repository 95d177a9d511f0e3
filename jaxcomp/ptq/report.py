"""What a quantization says about each matrix."""

from typing import NamedTuple


class LayerReport(NamedTuple):
    """How one matrix fared.

    Attributes:
      name: its leaf, with its position in brackets if the leaf is a stack.
      method: "gptq" or "rtn".
      error: the mean squared error that rounding adds to an output, on the calibration tokens. With
        correction it is measured from the corrected weight. None without calibration.
      rtn_error: the same for plain rounding to nearest. From 256 outputs up, it may be an
        estimate from at least 128 of them.
      note: what was done other than asked, if anything.
      tokens: how many calibration tokens it read, which for an expert is those routed to it. None
        without calibration.
      scheme: its format, with the group size if that is free, such as "w4a16:128".
    """

    name: str
    method: str
    error: float | None
    rtn_error: float | None
    note: str | None
    tokens: int | None = None
    scheme: str | None = None
