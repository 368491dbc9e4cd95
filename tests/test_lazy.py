import importlib
import subprocess
import sys

import pytest

from numfmt import lazy

PACKAGES = "numfmt", "numfmt.bench", "numfmt.ops", "numfmt.ptq", "numfmt.training"


@pytest.mark.parametrize("package", PACKAGES)
def test_every_deferred_name_loads_from_its_home(package):
    module = importlib.import_module(package)
    homes = lazy.deferred_imports(package)
    assert homes and {*module.__all__} <= {*dir(module)}
    for name, home in homes.items():
        assert getattr(module, name) is getattr(importlib.import_module(home), name)
    with pytest.raises(AttributeError, match=f"'{package}' has no attribute 'missing'"):
        module.missing  # noqa: B018


def test_importing_the_package_and_listing_it_loads_no_jax():
    code = "import sys, numfmt; print('testing' in dir(numfmt), 'jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"
