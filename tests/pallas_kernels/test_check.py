import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcomp.cli import main
from pallas_kernels import cases, check, devices, kernel, timing, trial, tuned
from pallas_kernels.grids import INT4
from pallas_kernels.packed_matmul.case import Case as Product
from tests.needs import GPU_BACKEND


@pytest.mark.gpu_kernels
def test_on_a_cpu_every_kernel_is_interpreted_and_agrees(capsys):
    assert main(["kernels", "--json"]) == 0
    printed = capsys.readouterr()
    assert "Pallas interpreter" in printed.err and "no GPU or TPU" in printed.err
    checks = json.loads(printed.out)["checks"]
    assert printed.err.count("| ok |") == len(checks)
    left_out = json.loads(printed.out)["not_checked"]
    assert list(left_out) == ["Mosaic GPU" if GPU_BACKEND == "triton" else "Triton"]
    for backend in (GPU_BACKEND, "tpu"):
        own = [x["kernel"] for x in checks if x["backend"].startswith(devices.TITLES[backend])]
        for name in ("fake_quant", "LSQ", "gptq_block", "packed_matmul", "encode", "decode"):
            assert any(name in each for each in own)
    assert any("Blackwell" in x["backend"] for x in checks) == (GPU_BACKEND == "mosaic_gpu")
    assert all(x["interpreted"] and x["seconds"] is None for x in checks)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """What a made-up kernel does, and how long it is said to take."""

    behaviour: str = "right"
    seconds: float = 1


def crash(x):
    raise NotImplementedError("no\nlowering")


BEHAVIOURS = {
    "right": jnp.copy,
    "off": lambda x: x * 1.01,
    "nan": lambda x: x.at[3].set(jnp.nan),
    "crash": crash,
}


class Kernel(kernel.Kernel):
    def in_place_of(self, reference):
        return lambda x: (BEHAVIOURS[self.tiles.behaviour](x), self.tiles.seconds)


@dataclasses.dataclass(frozen=True)
class Case(kernel.Case):
    """A copy. Its result carries its time, which is 2 for the reference."""

    name: str
    tiles: tuple[Tiles, ...]
    size, tolerance = "9", 1e-3

    @property
    def variant(self):
        return self.name

    def kernels(self):
        return [Kernel("tpu", self.tiles[0], self.tiles[1:])]

    def small(self):
        return self

    def operands(self, rng):
        return (rng.standard_normal(9, np.float32),)

    def call(self, run, x):
        return run(lambda x: (x, 2.0), x)

    def values(self, result, x):
        return result[0]


@pytest.fixture
def on_a_device(monkeypatch, tmp_path):
    """Returns a function that runs the command on cases, as if on a TPU."""
    client = types.SimpleNamespace(platform_version="")
    device = types.SimpleNamespace(platform="tpu", device_kind="TPU v9", client=client)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(timing.Limits, "measure", lambda: timing.Limits(760.0, 1e12, 1e-5))
    monkeypatch.setattr(timing, "seconds", lambda call: float(call()[1]))

    def run(*working, flags=()):
        monkeypatch.setattr(cases, "AWKWARD", [Case("good", (Tiles(),))])
        monkeypatch.setattr(cases, "WORKING", working)
        return main(["kernels", *flags])

    return run


def in_use(case):
    return tuned.applied(case.kernels()[0], case.variant, "TPU v9")


def test_the_fastest_tiles_are_kept_and_a_slow_kernel_is_turned_off(on_a_device, capsys):
    quick = Case("quick", (Tiles(seconds=3), Tiles(seconds=0.5), Tiles("crash"), Tiles()))
    slow = Case("slow", (Tiles(seconds=4),))
    assert on_a_device(quick, slow, flags=["--json"]) == 0
    assert (in_use(quick).tiles, in_use(quick).gains) == (Tiles(seconds=0.5), True)
    assert not in_use(slow).gains
    printed = capsys.readouterr()
    assert (
        "4.00 times XLA's speed |" in printed.err
        and "0.50 times XLA's speed, so not used" in printed.err
    )
    entry = json.loads(printed.out)["checks"][1]
    assert (entry["seconds"], entry["reference_seconds"]) == (0.5, 2)
    assert entry["limit_seconds"] == pytest.approx((2 * 36 + 4) / 760)


def test_past_the_deadline_only_the_default_tiles_are_timed(on_a_device, monkeypatch):
    monkeypatch.setattr(cases, "WORKING", [Case("late", (Tiles(), Tiles(seconds=0.5)))])
    monkeypatch.setattr(cases, "AWKWARD", [])
    (result,) = check.measured(jax.local_devices()[0], timing.Limits.measure(), deadline=0)
    assert (result.seconds, result.untried) == (1, 1)


@pytest.mark.parametrize(
    ("tiles", "message"),
    [
        ((Tiles("off"),), "which is more than 0.001"),
        ((Tiles(), Tiles("nan")), "differs by inf"),
        ((Tiles("crash"),), "NotImplementedError: no lowering"),
    ],
)
def test_a_bad_kernel_fails_the_command_and_the_rest_still_run(on_a_device, capsys, tiles, message):
    bad, later = Case("bad", tiles), Case("later", (Tiles(),))
    assert on_a_device(bad, later) == 1
    printed = capsys.readouterr()
    assert message in printed.out and "| FAILED |" in printed.out and "| later |" in printed.out
    assert "1 of 3 checks failed" in printed.err
    assert not in_use(bad).gains and in_use(later).gains


@pytest.mark.parametrize("behaviour", ["off", "nan", "crash"])
def test_a_failed_trial_warns_once_and_stays_out_of_the_callers_trace(behaviour, recwarn):
    case, device = Case("tried", (Tiles(behaviour), Tiles())), jax.devices()[0]
    (bad,) = case.kernels()

    def step(x):
        assert not trial.passes(case, bad, device) and not trial.passes(case, bad, device)
        assert trial.passes(case, dataclasses.replace(bad, tiles=Tiles()), device)
        return x

    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        assert not jax.make_jaxpr(step)(1.0).eqns
    assert ["does not use its TPU kernel for tried" in str(x.message) for x in recwarn] == [True]


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_real_kernel_passes_its_trial(tokens):
    case = Product(tokens, 4096, 14336, INT4, 128, zero_dtype="int8").small()
    for each in (x for x in case.kernels() if x.backend == GPU_BACKEND):
        assert trial.passes(case, dataclasses.replace(each, interpret=True), jax.devices()[0])


def test_limits_are_measured():
    limits = timing.Limits.measure(side=64)
    assert limits.seconds(2 * limits.bytes_a_second, limits.flops_a_second) == 2
    assert limits.seconds(limits.bytes_a_second, 3 * limits.flops_a_second) == pytest.approx(3)
