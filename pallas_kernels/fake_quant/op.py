import jax
import jax.numpy as jnp

from pallas_kernels.fake_quant import reference

_op = jax.custom_vjp(reference.forward)
_op.defvjp(lambda *a: (reference.forward(*a), a), lambda r, g: reference.backward(r[0], g, *r[1:]))


def fake_quant(x, d, q_m, t=None, *, implementation=None):
    s = jnp.broadcast_arrays(*(jnp.asarray(v, jnp.float32) for v in (d, q_m, t) if v is not None))
    return _op(x, s[0], s[1], None if t is None else s[2])
