"""Whole programs, traced for an H100 that is only described."""

import re

import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.numerics.routing import routed_matmul
from pallas_kernels import backend
from tests.needs import GPU_BACKEND
from tests.pallas_kernels.test_backend import H100, described
from tests.test_docs import SNIPPETS
from tests.toys import normal

pytestmark = [
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
    pytest.mark.gpu_kernels,
]
NAMES = "fake_quant_forward", "fake_quant_backward", "gptq_block", "packed_matmul"


def kernels(function, *arguments):
    with described(H100):
        traced = function.trace(*arguments)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    is_called = re.search(rf"custom_call @\S*{GPU_BACKEND}", text)
    return {name for name in NAMES if is_called and name in str(traced.jaxpr)}


def test_the_readmes_train_step_calls_the_kernels():
    scope = {}
    exec(SNIPPETS["README.md-0"].partition("for _ in range")[0], scope)
    found = kernels(*(scope[name] for name in ("train_step", "state", "x", "y")))
    # Its quantizers are linear, and Triton's kernels for those lost to XLA.
    assert found == (set(NAMES[:2]) if GPU_BACKEND == "mosaic_gpu" else set())


def test_gptq_calls_its_kernel(monkeypatch):
    """It runs here, since each program also holds the reference for a CPU."""
    used, run = set(), backend.run
    monkeypatch.setattr(backend, "run", lambda *a, **k: used.add(a[0].backend) or run(*a, **k))
    floats, x = {"w": normal(0, 64, 37)}, normal(1, 200, 64)
    with described(H100):
        _, params = jaxcomp.quantize(lambda params, x: x @ params["w"], floats, [(x,)])
    assert used == {GPU_BACKEND}
    assert np.square(params["w"].dequantize() - floats["w"]).mean() < 0.03


@pytest.mark.skipif(GPU_BACKEND == "triton", reason="only Mosaic GPU has a kernel for experts")
@pytest.mark.parametrize("is_ragged", [True, False])
def test_packed_experts_reach_the_kernel(is_ragged):
    def model(params, x):
        if is_ragged:
            return jax.lax.ragged_dot(x, params["w"], np.int32([5, 0, 30]))
        chosen = np.arange(80).reshape(40, 2) % 4 - 1
        return routed_matmul(x[:, None], params["w"], chosen, np.ones((40, 2), np.float32))

    x, floats = normal(0, 40, 128), {"w": normal(1, 3, 128, 128) / 11}
    options = {"method": "rtn", "implementation": "gpu_interpret"}
    apply, params = jaxcomp.quantize(model, floats, [(x,)], **options)
    assert "packed_matmul" in str(jax.make_jaxpr(apply)(params, x))
    expected = jax.vjp(lambda x: model({"w": params["w"].dequantize()}, x), x)
    result, pullback = jax.vjp(jax.jit(lambda x: apply(params, x)), x)
    np.testing.assert_allclose(result, expected[0], atol=1e-4)
    np.testing.assert_allclose(pullback(result)[0], expected[1](result)[0], atol=1e-4)
