import dataclasses
import functools
import types

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels import backend, devices, trial, tuned
from pallas_kernels.fake_quant import fake_quant
from pallas_kernels.fake_quant.case import Case
from pallas_kernels.grids import INT4
from pallas_kernels.packed_matmul import packed_matmul
from pallas_kernels.packed_matmul.case import Case as Product
from tests.needs import GPU_BACKEND

pytestmark = [
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
    pytest.mark.gpu_kernels,
]

H100 = AbstractDevice("NVIDIA H100", None, "gpu")
T4 = AbstractDevice("Tesla T4", None, "gpu")
V5E = AbstractDevice("TPU v5 lite", 1, "tpu")
CASE = Case((8, 8), "float32", "tensor", is_full=True)
X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(8, 8)


def described(device, **axes):
    mesh = AbstractMesh((4,) * len(axes), tuple(axes), tuple(axes.values()), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def step():
    """A new function each time, so that no test sees another's trace."""
    return jax.jit(jax.value_and_grad(lambda x, d: fake_quant(x, d, 1.0, 0.5).sum(), (0, 1)))


def kernel_calls(platform, x=X):
    text = step().trace(x, 0.25).lower(lowering_platforms=(platform,)).as_text()
    return sum(
        "custom_call" in line and any(name in line for name in (GPU_BACKEND, "tpu_custom_call"))
        for line in text.splitlines()
    )


@pytest.mark.parametrize(
    ("device", "platform", "calls"),
    [(H100, "cuda", 2), (V5E, "tpu", 2), (T4, "cuda", 0)],
)
def test_the_platform_picks_the_kernel(device, platform, calls):
    with described(device):
        assert kernel_calls(platform) == calls


@pytest.mark.parametrize(("axis_type", "calls"), [(AxisType.Explicit, 2), (AxisType.Auto, 0)])
def test_a_kernel_needs_a_known_sharding(axis_type, calls):
    with described(H100, data=axis_type):
        split = NamedSharding(jax.sharding.get_abstract_mesh(), P("data"))
        assert kernel_calls("cuda", jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=split)) == calls


def test_a_trace_made_for_an_accelerator_still_runs_on_a_cpu():
    with described(H100):
        traced = step().trace(X, 0.25)
    assert "fake_quant_forward" in str(traced.jaxpr)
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
def test_a_gpu_multiplies_in_the_kernel_only_where_it_gains(tokens, dtype, outputs, is_chosen):
    shapes = [(tokens, 4096), (outputs, 512), (outputs, 32)]
    operands = [*map(jax.ShapeDtypeStruct, shapes, [dtype, "uint32", dtype])]

    def has_kernel(implementation):
        matmul = functools.partial(packed_matmul, grid=INT4, implementation=implementation)
        with described(H100):
            return "_run_kernel" in str(jax.jit(matmul).trace(*operands).jaxpr)

    assert has_kernel(None) == is_chosen and has_kernel("gpu")


@pytest.mark.parametrize(("batch", "has_kernel"), [(8, True), (70_000, False)])
def test_a_long_mapped_axis_takes_the_reference(batch, has_kernel):
    nested = jax.vmap(jax.vmap(lambda x: fake_quant(x, 0.25, 1.0, 0.5)))
    with described(H100):
        traced = jax.jit(nested).trace(jax.ShapeDtypeStruct((batch, 2, 8), np.float32))
        assert (GPU_BACKEND in traced.lower(lowering_platforms=("cuda",)).as_text()) == has_kernel


def test_tuning_does_not_give_a_small_product_to_the_kernel(attach):
    attach(1, "gpu", "NVIDIA H100", "9.0")
    large, small = (Product(512, size, size, INT4, 128) for size in (4096, 256))
    assert backend.choose(None, large, X) is None
    measured = dataclasses.replace(backend.choose("gpu", large, X), gains=True)
    tuned.save("NVIDIA H100", [(large.variant, measured)])
    assert backend.choose(None, large, X) and backend.choose(None, small, X) is None


def test_symbolic_shapes_take_the_reference():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), np.float32)
    with described(V5E):
        assert "_run_kernel" not in str(step().trace(x, 0.25).jaxpr)


@pytest.fixture
def attach(monkeypatch, tmp_path):
    """Pretends that devices are attached, on which every kernel passes its trial."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def attach(count, platform, kind, capability=None):
        device = types.SimpleNamespace(
            platform=platform, device_kind=kind, compute_capability=capability
        )
        monkeypatch.setattr(jax, "devices", lambda: [device] * count)
        monkeypatch.setattr(jax, "local_devices", lambda: [device] * count)
        monkeypatch.setattr(trial, "passes", lambda *_: True)

    return attach


@pytest.mark.parametrize(
    ("machine", "with_triton", "with_mosaic"),
    [
        ((1, "gpu", "NVIDIA H100", "9.0"), "triton", "mosaic_gpu"),
        ((1, "gpu", "NVIDIA A100-SXM4-40GB", "8.0"), "triton", None),
        ((1, "gpu", "NVIDIA GeForce RTX 5090", "12.0"), "triton", "mosaic_gpu"),
        ((1, "gpu", "Tesla T4", "7.5"), None, None),
        ((1, "gpu", "AMD Instinct MI300X", "gfx942"), None, None),
        ((2, "gpu", "NVIDIA H100", "9.0"), None, None),
        ((1, "tpu", "TPU v5 lite"), "tpu", "tpu"),
        ((4, "tpu", "TPU v5 lite"), None, None),
    ],
)
def test_choice_from_the_attached_devices(attach, machine, with_triton, with_mosaic):
    attach(*machine)
    chosen = backend.choose(None, CASE, X)
    assert (chosen and chosen.backend) == (with_triton if GPU_BACKEND == "triton" else with_mosaic)


@pytest.mark.parametrize(
    ("capability", "title"),
    [("9.0", "Mosaic GPU, Hopper"), ("10.3", "Mosaic GPU, Blackwell"), ("12.0", "Triton")],
)
def test_each_generation_gets_its_own_product(attach, monkeypatch, capability, title):
    attach(1, "gpu", "NVIDIA", capability)
    monkeypatch.setattr(devices, "jax_obstacle", lambda _: None)
    assert backend.choose("gpu", Product(1, 256, 256, INT4, 128), X).title == title


def test_forcing_names_why_each_kernel_cannot_run(attach, monkeypatch):
    attach(1, "gpu", "NVIDIA A100", "8.0")
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: None)
    assert backend.choose(None, CASE, X) is None
    with pytest.raises(ValueError, match=r"capability 9\.0 or more.*A100.*no Triton back end"):
        backend.choose("gpu", CASE, X)


def test_a_kernel_that_fails_its_trial_runs_only_if_forced(attach, monkeypatch):
    attach(1, "gpu", "NVIDIA H100", "9.0")
    monkeypatch.setattr(trial, "passes", lambda *_: False)
    assert backend.choose(None, CASE, X) is None and backend.choose("gpu", CASE, X).forced


def test_what_was_measured_decides_on_that_kind_of_device(attach):
    attach(1, "gpu", "NVIDIA H100", "9.0")
    usual = backend.choose(None, CASE, X)
    best = dataclasses.replace(usual, tiles=usual.other_tiles[0])
    tuned.save("NVIDIA H100", [(CASE.variant, best)])
    assert backend.choose(None, CASE, X) == best != usual
    tuned.save("NVIDIA H100", [(CASE.variant, dataclasses.replace(best, gains=False))])
    assert backend.choose(None, CASE, X) is None
    assert backend.choose("gpu", CASE, X).tiles == best.tiles
    attach(1, "gpu", "NVIDIA H200", "9.0")
    assert backend.choose(None, CASE, X) == usual


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"version": 2}',
        '{"version": 1, "kernels": [3]}',
        '{"version": 1, "kernels": [{"variant": "a", "backend": "tpu", "tiles": {}, "gains": []}]}',
    ],
)
def test_a_damaged_record_of_tuning_is_named_and_passed_over(attach, content):
    attach(1, "tpu", "TPU v5 lite")
    (file := tuned.path("TPU v5 lite")).parent.mkdir(parents=True)
    file.write_text(content)
    with pytest.warns(RuntimeWarning, match="cannot use .*tpu-v5-lite"):
        assert backend.choose(None, CASE, X) == CASE.kernels()[-1]


def test_forcing_triton_on_a_t4_names_the_cause():
    with described(T4), pytest.raises(ValueError, match=r"capability 8\.0 or more.*Tesla T4"):
        backend.choose("gpu", CASE, X)
    with described(T4):
        assert backend.choose("gpu_interpret", CASE, X).interpret


def test_the_environment_can_turn_the_kernels_off(monkeypatch):
    monkeypatch.setenv("JAXCOMP_IMPLEMENTATION", "reference")
    with described(H100):
        assert kernel_calls("cuda") == 0
