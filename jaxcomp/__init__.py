"""Makes JAX and Flax models smaller. A model is a pair `(apply, params)`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcomp import coreset, linen, llm, memory, nnx
    from jaxcomp.checkpoint.export import export
    from jaxcomp.checkpoint.store import load, save
    from jaxcomp.comm.allocation import choose_bits
    from jaxcomp.comm.mean import compressed_mean
    from jaxcomp.comm.optimistic import averaged_params, qoda, qoda_adam
    from jaxcomp.coreset.teacher import Teacher, distillation_loss
    from jaxcomp.graph.pruning.find_groups import find_groups
    from jaxcomp.graph.pruning.groups import Groups
    from jaxcomp.graph.pruning.shrink import shrink
    from jaxcomp.numerics.learned_bits import LearnedBits
    from jaxcomp.numerics.learned_step import LSQ
    from jaxcomp.numerics.quantized_array import QuantizedArray
    from jaxcomp.optim.adafactor import adafactor, scale_by_adafactor
    from jaxcomp.optim.axes import FactorAxes, factor_axes
    from jaxcomp.optim.rounding import stochastic_rounding
    from jaxcomp.ptq.quantize import quantize
    from jaxcomp.qat.quantizers import fake_quantize, pack
    from jaxcomp.qat.state import progress
    from jaxcomp.qat.transforms import geta, prune
    from jaxcomp.report.summary import summary

__version__ = "0.2.0"

__all__ = [
    "LSQ",
    "FactorAxes",
    "Groups",
    "LearnedBits",
    "QuantizedArray",
    "Teacher",
    "adafactor",
    "averaged_params",
    "choose_bits",
    "compressed_mean",
    "coreset",
    "distillation_loss",
    "export",
    "factor_axes",
    "fake_quantize",
    "find_groups",
    "geta",
    "linen",
    "llm",
    "load",
    "memory",
    "nnx",
    "pack",
    "progress",
    "prune",
    "qoda",
    "qoda_adam",
    "quantize",
    "save",
    "scale_by_adafactor",
    "shrink",
    "stochastic_rounding",
    "summary",
]

# Names load on first use, so that importing the package does not import JAX.
_HOMES = {
    "FactorAxes": "optim.axes",
    "Groups": "graph.groups",
    "LSQ": "numerics.learned_step",
    "LearnedBits": "numerics.learned_bits",
    "QuantizedArray": "numerics.quantized_array",
    "Teacher": "coreset.teacher",
    "adafactor": "optim.adafactor",
    "averaged_params": "comm.optimistic",
    "choose_bits": "comm.allocation",
    "compressed_mean": "comm.mean",
    "distillation_loss": "coreset.teacher",
    "export": "checkpoint.export",
    "factor_axes": "optim.axes",
    "fake_quantize": "qat.quantizers",
    "find_groups": "graph.grouping",
    "geta": "qat.transforms",
    "load": "checkpoint.store",
    "pack": "qat.quantizers",
    "progress": "qat.state",
    "prune": "qat.transforms",
    "qoda": "comm.optimistic",
    "qoda_adam": "comm.optimistic",
    "quantize": "ptq.quantize",
    "save": "checkpoint.store",
    "scale_by_adafactor": "optim.adafactor",
    "shrink": "graph.shrink",
    "stochastic_rounding": "optim.rounding",
    "summary": "report.summary",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
