from pathlib import Path

import jax
import pytest
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests.jaxcomp.qat import released
from tests.toys import history


# The losses are those of version 0.1.0, on the next step and on the last.
@pytest.mark.parametrize(
    ("name", "first", "last", "bits"),
    [("geta", 0.5700495, 0.3665541, (6, 4)), ("prune", 0.6815099, 0.4707228, (4, 6))],
)
def test_a_run_that_the_release_saved_goes_on(name, first, last, bits):
    apply, groups, step, fresh = released.build(name)
    restored = ocp.load(Path(__file__).parent / "states_1" / name, jax.device_get(fresh))
    assert jaxcomp.progress(restored).stage_name == "pruning"
    steps = history(step, *restored, released.STEPS - released.SAVED)
    assert steps[0][2] == pytest.approx(first, 1e-5)
    assert steps[-1][2] == pytest.approx(last, 0.05)
    summary = jaxcomp.summary(*jaxcomp.shrink(apply, steps[-1][0], groups), released.X)
    assert summary.macs == summary.original_macs / 2
    assert {(row.weight_bits, row.activation_bits) for row in summary.layers} == {bits}


def test_so_does_one_whose_model_now_has_more_to_quantize():
    step, fresh = released.build_stacked(upgraded=True)
    restored = ocp.load(Path(__file__).parent / "states_1/stacked", jax.device_get(fresh))
    steps = history(step, *restored, released.STEPS - released.SAVED)
    assert steps[0][2] == pytest.approx(1.004321, 1e-5)
    assert steps[-1][2] == pytest.approx(0.728265, 0.05)
