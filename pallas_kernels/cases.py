"""The calls on which kernels are checked: each op at an awkward size, and at a working one."""

from pallas_kernels.bucket_codes.case import Case as Codes
from pallas_kernels.fake_quant.case import Case as FakeQuant
from pallas_kernels.gptq_block.case import Case as Block
from pallas_kernels.grids import FP4, FP8, INT4, INT8, IQ4, Grid
from pallas_kernels.kernel import Case
from pallas_kernels.packed_matmul.case import Case as Product

_FOUR_BITS = -8, 7

# They fill no tile, and are small enough to interpret.
AWKWARD: list[Case] = [
    FakeQuant((37, 130), "bfloat16", "tensor"),
    FakeQuant((131, 270), "float32", "channel", is_full=True),
    FakeQuant((45, 70), "float32", "channel", _FOUR_BITS, is_full=True),
    FakeQuant((45, 7, 48), "float32", "row", FP4),
    Block(27, 300, INT4),
    Block(16, 260, FP8),
    Block(16, 260, IQ4),
    Product(3, 1216, 70, INT4, 64, zero_dtype="int8"),
    Product(133, 960, 130, INT8, 960),
    Product(5, 320, 70, FP4, 16, "float32", scale_dtype="float32"),
    Product(9, 200, 70, FP8, 200),
    Product(2, 192, 70, IQ4, 32),
    Product(7, 192, 70, Grid(2), 64, "float16", scale_dtype="float16", zero_dtype="float32"),
    Product(29, 320, 70, FP4, 32, experts=3),
    Codes("encode", 101, 5),
    Codes("decode", 101, 5),
]

# One for each variant that is tuned. They outgrow a device's cache, and outlast a call's dispatch.
WORKING: list[Case] = [
    Product(1, 8192, 28672, INT4, 128),
    Product(512, 8192, 28672, INT4, 128),
    Block(64, 14336, INT4),
    FakeQuant((8192, 4096), "bfloat16", "tensor"),
    FakeQuant((4096, 4096), "float32", "tensor", is_full=True),
    FakeQuant((4096, 4096), "float32", "channel", is_full=True),
    FakeQuant((8192, 4096), "bfloat16", "tensor", _FOUR_BITS),
    FakeQuant((4096, 4096), "float32", "channel", _FOUR_BITS),
    FakeQuant((8192, 32, 128), "float32", "row", _FOUR_BITS),
    Codes("encode", 2**19, 4),
    Codes("decode", 2**19, 4),
    Product(16, 8192, 28672, INT8, 8192),
    Product(512, 8192, 28672, INT8, 8192),
    Product(1, 8192, 28672, FP4, 16, scale_dtype="float32"),
    Product(64, 2048, 768, INT4, 128, experts=128),
]
