import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.thorough
def test_eight_devices(pytestconfig):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.transforms.on_devices"]
    assert subprocess.run(command, env=environment, cwd=pytestconfig.rootpath).returncode == 0
