"""The offline targets. `make kernels` compiles every form for every architecture; CI a few."""

import json
import math
import subprocess
import sys

import pytest

from numfmt.bench import instructions
from pallas_kernels.weight_only.layout import Layout
from tests.support import in_a_new_process

pytestmark = pytest.mark.kernel
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # CUDA's programming guide


@pytest.fixture(autouse=True)
def compiler():
    pytest.importorskip("jax_cuda13_plugin")


def assert_meets_its_targets(row, architecture):
    assert 1 < row["instructions"] <= (row["budget"] or math.inf), row
    assert row["spilled_bytes"] == 0 and not row["serialized"], row
    assert 0 < row["shared_bytes"] <= 1024 * SHARED_KIB[architecture], row


@pytest.mark.parametrize(
    ("kind", "rows", "mma"),
    [
        pytest.param("nvfp4", 1, False, marks=pytest.mark.compiler),
        pytest.param("int4", 16, True, marks=pytest.mark.compiler),
        ("int8", 2048, False),
    ],
)
@pytest.mark.sampled(2)
def test_weight_only(kind, rows, mma):
    assert_meets_its_targets(instructions.count(Layout(kind), rows, 90, mma), 90)


@pytest.mark.parametrize("name", ["mxfp8 cast", "nvfp4 cast of gradients"])
def test_block_scaled_casts(name):
    assert_meets_its_targets(instructions.count_cast(name, 90), 90)


def test_blackwell_converts_to_fp4_in_hardware():
    row = in_a_new_process(instructions.count_cast, "nvfp4 cast of activations", 100)
    assert row["budget"] == 40
    assert_meets_its_targets(row, 100)


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_form(architecture, tmp_path):
    command = [sys.executable, "-m", "numfmt", "bench", "kernels", "--json", tmp_path / "rows.json"]
    subprocess.run([*command, f"--architecture={architecture}"], check=True)
    rows = json.loads((tmp_path / "rows.json").read_bytes())["rows"]
    assert len(rows) == len(instructions.forms(architecture))
    for row in rows:
        assert_meets_its_targets(row, architecture)
