"""Makes JAX and Flax models smaller. A model is a pair `(apply, params)`."""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the names. They load on first use, so importing the package imports no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
