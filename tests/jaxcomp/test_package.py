import subprocess
import sys

import jaxcomp


def test_importing_the_package_does_not_import_jax():
    code = "import sys, jaxcomp; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_every_public_name_is_there_and_documented():
    for module in (jaxcomp, jaxcomp.linen, jaxcomp.nnx, jaxcomp.llm):
        assert all(getattr(module, name).__doc__ for name in module.__all__)
