# The public names. lazy_loader reads this file at run time, and type checkers read it too.

from . import coreset as coreset
from . import linen as linen
from . import llm as llm
from . import memory as memory
from . import nnx as nnx
from .checkpoint.export import export as export
from .checkpoint.store import load as load
from .checkpoint.store import save as save
from .comm.allocation import choose_bits as choose_bits
from .comm.mean import compressed_mean as compressed_mean
from .comm.optimistic import averaged_params as averaged_params
from .comm.optimistic import qoda as qoda
from .comm.optimistic import qoda_adam as qoda_adam
from .distill import Teacher as Teacher
from .distill import distillation_loss as distillation_loss
from .graph.inputs import Call as Call
from .graph.pruning.find_groups import find_groups as find_groups
from .graph.pruning.groups import Groups as Groups
from .graph.pruning.shrink import shrink as shrink
from .numerics.learned_bits import LearnedBits as LearnedBits
from .numerics.learned_step import LSQ as LSQ
from .numerics.quantized_array import QuantizedArray as QuantizedArray
from .optim.adafactor import adafactor as adafactor
from .optim.adafactor import scale_by_adafactor as scale_by_adafactor
from .optim.axes import FactorAxes as FactorAxes
from .optim.axes import factor_axes as factor_axes
from .optim.rounding import stochastic_rounding as stochastic_rounding
from .ptq.quantize import quantize as quantize
from .ptq.report import LayerReport as LayerReport
from .qat.quantizers import fake_quantize as fake_quantize
from .qat.quantizers import pack as pack
from .qat.state import progress as progress
from .qat.transforms import geta as geta
from .qat.transforms import prune as prune
from .report.summary import summary as summary

__version__: str
