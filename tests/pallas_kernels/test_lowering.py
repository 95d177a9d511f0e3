"""The half of compiling for a TPU that needs no libtpu: from Pallas to Mosaic."""

import re

import jax
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from tests.pallas_kernels import compile_kernels

V5E = AbstractDevice("TPU v5 lite", 1, "tpu")


def test_every_case_is_lowered_to_its_tpu_kernel():
    for name, kernels, function, arguments in compile_kernels.cases(jax.devices()[:4], V5E):
        given = arguments[0].sharding.mesh
        mesh = AbstractMesh(
            given.axis_sizes, given.axis_names, given.axis_types, abstract_device=V5E
        )
        described = jax.tree.map(
            lambda x, mesh=mesh: x.update(sharding=NamedSharding(mesh, x.sharding.spec)), arguments
        )
        with jax.sharding.use_abstract_mesh(mesh):
            lowered = jax.jit(function).trace(*described).lower(lowering_platforms=("tpu",))
        called = re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', lowered.as_text())
        assert all(any(kernel in call for call in called) for kernel in kernels), (name, called)
