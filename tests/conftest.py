import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tests import needs

jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads would spin on the other worker.

# Most of the suite's time is compilation. These tests are about logic, so XLA need not optimize.
# The kernels, the numerics, the solver, parity and the examples run as users compile them.
UNOPTIMIZED = {
    *("test_cli", "test_composition", "test_devices", "test_export", "test_groups"),
    *("test_levels", "test_linen", "test_mean", "test_nnx", "test_optimistic"),
    *("test_quantization", "test_quantize", "test_quantizers", "test_resume", "test_rules"),
    *("test_sharded", "test_shrink", "test_spread", "test_store", "test_summary"),
    *("test_architectures", "test_budgets", "test_coreset", "test_transforms", "test_saves"),
    *("test_padding", "test_stored_states", "test_output", "test_serving", "test_source"),
    *("test_released", "test_scalars", "test_saving", "test_plan", "test_calibration"),
    *("test_onnx", "test_nnx_methods", "test_kinds", "test_api_examples", "test_stacks"),
    *("test_serving_formats", "test_tuning", "test_compress", "test_shapes"),
    *("test_families", "test_experts", "test_published", "test_size", "test_gguf", "test_formats"),
}


@pytest.fixture(autouse=True, scope="session")
def compilation_cache(tmp_path_factory, worker_id):
    """Lets all workers, and the processes that they start, reuse what any has compiled."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base if worker_id == "master" else base.parent) / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    reset_cache()  # Whatever was compiled while collecting found no cache.


@pytest.fixture(autouse=True, scope="module")
def optimization(request):
    jax.config.update("jax_disable_most_optimizations", request.path.stem in UNOPTIMIZED)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu_interpret" in item.name:
            item.add_marker("gpu_kernels")
        if item.path.stem in UNOPTIMIZED:
            item.add_marker("unoptimized")


def pytest_collection_finish():
    """Tracing makes so many objects that the collector would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def pytest_runtest_setup(item):
    if item.get_closest_marker("nnx"):
        needs.nnx()
