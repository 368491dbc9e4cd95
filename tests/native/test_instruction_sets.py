"""Each instruction set passes the kernels' tests: sanitized, and emulated where it must be."""

import os
import shutil
from pathlib import Path

import pytest

from tests.native import (
    harness,
    test_accumulate,
    test_attention,
    test_calibration,
    test_casts,
    test_kernels,
    test_scaled_product,
)

# `make native` compiles as users' machines do, which takes several times as long.
THOROUGH = bool(os.environ.get("NUMFMT_TEST_THOROUGH"))
LEVEL = "-O2" if THOROUGH else "-O0"
SANITIZED = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
CPUINFO = Path("/proc/cpuinfo")
FEATURES = CPUINFO.read_text().split() if CPUINFO.exists() else []
on_x86 = pytest.mark.skipif("avx2" not in FEATURES, reason="needs an x86-64 with AVX2")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native")]


def check(name, command):
    with harness.running(command) as found:
        assert found == name
        test_kernels.run_all()
        test_casts.run_all()
        test_attention.run_small()
        test_scaled_product.run_small()
        test_accumulate.run_small()
        test_calibration.run_small()


def avx512_flags(*extensions):
    """Real instructions if this processor has them all."""
    needed = "avx512bw", "avx512vl", *extensions
    if {*needed} <= {feature.replace("_", "") for feature in FEATURES}:
        return [f"-m{each}" for each in (*needed, "fma")]
    return ["-I", harness.HERE / "emulated", *(f"-D__{each.upper()}__" for each in needed)]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param(
            "avx512",
            avx512_flags("avx512vnni", "avx512bf16", "avx512vbmi2"),
            marks=on_x86,
            id="avx512",
        ),
        pytest.param(
            "avx2", ["-mavx2", "-mfma", "-mf16c"], marks=[on_x86, pytest.mark.thorough], id="avx2"
        ),
        *[
            pytest.param("portable", [], id="portable"),  # which the aarch64 test always runs
            pytest.param("avx512", avx512_flags(), marks=on_x86, id="avx512-least"),
        ]
        * THOROUGH,
    ],
)
def test_under_the_sanitizers(name, flags, tmp_path):
    check(name, [harness.compiled("g++", [LEVEL, *SANITIZED, *flags], tmp_path)])


def test_aarch64_under_qemu(tmp_path):
    if not all(map(shutil.which, ("aarch64-linux-gnu-g++", "qemu-aarch64"))):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    program = harness.compiled("aarch64-linux-gnu-g++", [LEVEL, "-static"], tmp_path)
    check("portable", ["qemu-aarch64", program])
