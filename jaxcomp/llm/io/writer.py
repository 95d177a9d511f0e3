"""The seam between a job and the kind of folder that it writes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from jaxcomp.llm.io.compressed_writer import CompressedTensorsWriter
from jaxcomp.llm.io.dense import DenseWriter
from jaxcomp.llm.io.gguf.writer import GgufWriter
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.staging import Staging
from jaxcomp.llm.models.dense import Flat, Leaf
from jaxcomp.llm.models.spec import Spec
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.gguf_formats import GgufFormat
from jaxcomp.ptq.report import LayerReport


class Writer(Protocol):
    """Writes a model into a staging folder: one shard for the embedding and head, and one a block.

    Making one touches no file. The caller starts and publishes the staging folder:

        writer = choose(formats)(checkpoint, formats, ignored, staging)
        staging.start(writer.config(), companions)
        writer.write_ends(tensors)
        writer.write_block(0, params, reports)  # And so on.
        report = writer.finish(report)
        staging.publish(out)

    Args:
      checkpoint: the model that the result is a copy of.
      formats: that of each quantized layer, by a name such as "model.layers.0.mlp.up_proj". The
        embedding may be among them, and so may a head that is not tied.
      ignored: the dense layers that stay float, the head included.
      staging: a folder of one more shard than there are blocks.

    Attributes:
      MENU: the schemes that a target size chooses from. Its engine runs them all.
      DENSE_MENU: those, and any that it runs only in blocks' layers that are not experts.
      EMBEDDING_MENU: those of `MENU` that its engine looks tokens up in.
      TIMES: how long its engine takes to multiply by a weight of a scheme. The usual time is 1.
      IS_ONE_FILE: whether `finish` copies the shards into one file, whose size is then reported.
    """

    MENU: ClassVar[tuple[str, ...]]
    DENSE_MENU: ClassVar[tuple[str, ...]]
    EMBEDDING_MENU: ClassVar[tuple[str, ...]]
    TIMES: ClassVar[Mapping[str, float]]
    IS_ONE_FILE: ClassVar[bool]

    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: Mapping[str, Format],
        ignored: Sequence[str],
        staging: Staging,
    ) -> None: ...

    @staticmethod
    def check(spec: Spec, formats: Mapping[str, Format]) -> None:
        """Raises a ValueError that names a layer which it could not store."""

    @staticmethod
    def warn(spec: Spec, formats: Mapping[str, Format]) -> None:
        """Logs what it can store, but some engine would not load."""

    @staticmethod
    def nbytes(spec: Spec, formats: Mapping[str, Format], dtype: np.dtype) -> int:
        """The bytes of the result's tensors, if those that stay float have this dtype."""

    @staticmethod
    def layer_bytes(format_: Format | None, shape: tuple[int, ...], dtype: np.dtype) -> int:
        """One [..., outputs, inputs] weight's share of those. None stands for float."""

    @staticmethod
    def copies(spec: Spec, name: str) -> int:
        """How many times a layer's bytes are stored, if it is packed."""

    @staticmethod
    def overhead(checkpoint: Checkpoint) -> int:
        """The most that all else in the files of weights can take, such as their headers."""

    @staticmethod
    def widths(spec: Spec) -> dict[str, int]:
        """For each layer, the run of inputs that a format's block must divide, or 0 for float."""

    @staticmethod
    def fused(spec: Spec) -> list[tuple[str, ...]]:
        """The groups of layers that its engine runs as one, and so needs in one format."""

    def config(self) -> dict[str, Any]:
        """The content of config.json."""

    def write_ends(self, tensors: Flat, reports: Sequence[LayerReport] = ()) -> None:
        """Writes the tensors outside the blocks, by their stored names, and the `copied` ones."""

    def rescaled(self, params: Flat) -> Flat:
        """A block's weights with the values that `write_block` stores. Most are not copied."""

    def write_block(self, number: int, params: Flat, reports: Sequence[LayerReport] = ()) -> None:
        """Writes a block's weights, such as "mlp.up_proj.weight": on the host, and folded."""

    def read_block(self, number: int) -> dict[str, Leaf]:
        """Returns the weights that `write_block` stored, on the host."""

    def finish(self, report: Mapping[str, Any]) -> dict[str, Any]:
        """Completes the folder. Returns the report, with sizes, layers and checksums added."""


def choose(formats: Mapping[str, Format], name: str | None = None) -> type[Writer]:
    """The writer for a model whose quantized layers have these formats.

    `name` is "gguf" or "compressed-tensors". Without it, the formats decide.
    """
    if name not in (None, "compressed-tensors", "gguf"):
        raise ValueError(f"The format must be 'compressed-tensors' or 'gguf', not {name!r}.")
    has_blocks = any(isinstance(each, GgufFormat) for each in formats.values())
    if name == "gguf" or (name is None and has_blocks):
        return GgufWriter
    return CompressedTensorsWriter if formats else DenseWriter
