"""Array operations behind jaxcomp: a `jax.numpy` reference each, and Pallas kernels for speed."""
