import functools
import types

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels import backend
from pallas_kernels.fake_quant import fake_quant
from pallas_kernels.grids import INT4
from pallas_kernels.packed_matmul import packed_matmul

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

H100 = AbstractDevice("NVIDIA H100", None, "gpu")
T4 = AbstractDevice("Tesla T4", None, "gpu")
V5E = AbstractDevice("TPU v5 lite", 1, "tpu")
TRITON = pytest.mark.triton
X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(8, 8)


def described(device, **axes):
    mesh = AbstractMesh((4,) * len(axes), tuple(axes), tuple(axes.values()), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def step():
    """A new function each time, so that no test sees another's trace."""
    return jax.jit(jax.value_and_grad(lambda x, d: fake_quant(x, d, 1.0).sum(), (0, 1)))


def kernel_calls(platform, x=X):
    text = step().trace(x, 0.25).lower(lowering_platforms=(platform,)).as_text()
    return sum(
        "custom_call" in line and ("triton" in line or "tpu_custom_call" in line)
        for line in text.splitlines()
    )


@pytest.mark.parametrize(
    ("device", "platform", "calls"),
    [pytest.param(H100, "cuda", 2, marks=TRITON), (V5E, "tpu", 2), (T4, "cuda", 0)],
)
def test_the_platform_picks_the_kernel(device, platform, calls):
    with described(device):
        assert kernel_calls(platform) == calls


@pytest.mark.parametrize(("axis_type", "calls"), [(AxisType.Explicit, 2), (AxisType.Auto, 0)])
@TRITON
def test_a_kernel_needs_a_known_sharding(axis_type, calls):
    with described(H100, data=axis_type):
        split = NamedSharding(jax.sharding.get_abstract_mesh(), P("data"))
        assert kernel_calls("cuda", jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=split)) == calls


@TRITON
def test_a_trace_made_for_an_accelerator_still_runs_on_a_cpu():
    with described(H100):
        traced = step().trace(X, 0.25)
    assert "pallas_call" in str(traced.jaxpr)
    compiled = traced.lower().compile()
    assert "conditional" not in compiled.as_text()
    jax.tree.map(np.testing.assert_allclose, compiled(X, 0.25), step()(X, 0.25))


@pytest.mark.parametrize(
    ("tokens", "dtype", "outputs", "is_chosen"),
    [
        (64, "bfloat16", 4096, True),
        (65, "bfloat16", 4096, False),
        (1, "float32", 4096, False),
        (1, "bfloat16", 1024, False),
    ],
)
@TRITON
def test_a_gpu_multiplies_in_the_kernel_only_where_it_gains(tokens, dtype, outputs, is_chosen):
    shapes = [(tokens, 4096), (outputs, 512), (outputs, 32)]
    operands = [*map(jax.ShapeDtypeStruct, shapes, [dtype, "uint32", dtype])]

    def has_kernel(implementation):
        matmul = functools.partial(packed_matmul, grid=INT4, implementation=implementation)
        with described(H100):
            return "pallas_call" in str(jax.jit(matmul).trace(*operands).jaxpr)

    assert has_kernel(None) == is_chosen and has_kernel("gpu")


def test_symbolic_shapes_take_the_reference():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), np.float32)
    with described(V5E):
        assert "pallas_call" not in str(step().trace(x, 0.25).jaxpr)


def attach(monkeypatch, count, platform, kind, capability=None):
    device = types.SimpleNamespace(
        platform=platform, device_kind=kind, compute_capability=capability
    )
    monkeypatch.setattr(jax, "devices", lambda: [device] * count)


@pytest.mark.parametrize(
    ("machine", "module"),
    [
        pytest.param((1, "gpu", "NVIDIA A100-SXM4-40GB", "8.0"), "gpu", marks=TRITON),
        pytest.param((1, "gpu", "NVIDIA GeForce RTX 5090", "12.0"), "gpu", marks=TRITON),
        ((1, "gpu", "Tesla T4", "7.5"), "reference"),
        ((1, "gpu", "AMD Instinct MI300X", "gfx942"), "reference"),
        ((2, "gpu", "NVIDIA H100", "9.0"), "reference"),
        ((1, "tpu", "TPU v5 lite"), "tpu"),
        ((4, "tpu", "TPU v5 lite"), "reference"),
    ],
)
def test_choice_from_the_attached_devices(monkeypatch, machine, module):
    attach(monkeypatch, *machine)
    assert backend.choose(None, X) == backend.Backend(module)


def test_a_jax_without_triton_takes_the_reference(monkeypatch):
    attach(monkeypatch, 1, "gpu", "NVIDIA H100", "9.0")
    monkeypatch.setattr(backend.importlib.util, "find_spec", lambda name: None)
    assert backend.choose(None, X) == backend.REFERENCE
    for forced in ("gpu", "gpu_interpret"):
        with pytest.raises(ValueError, match="has no Triton back end"):
            backend.choose(forced, X)


def test_forcing_triton_on_a_t4_names_the_cause():
    with described(T4), pytest.raises(ValueError, match=r"capability 8\.0 or more.*Tesla T4"):
        backend.choose("gpu", X)


def test_the_environment_can_turn_the_kernels_off(monkeypatch):
    monkeypatch.setenv("JAXCOMP_IMPLEMENTATION", "reference")
    with described(H100):
        assert kernel_calls("cuda") == 0
