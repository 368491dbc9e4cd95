"""Files and folders that commit 8cd842d wrote. `test_saving` opens a file of version 1."""

from pathlib import Path

import numpy as np
import pytest

import numfmt as nf
from tests.llm.tiny import TOKENS
from tests.support import relative_error

RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_later_format_version_opens(version):
    loaded = nf.checkpoints.load(RELEASED / f"{version}.safetensors")
    expected = np.load(RELEASED / f"{version}-decoded.npz")
    assert sorted(loaded) == sorted(expected)
    for name, q in loaded.items():
        np.testing.assert_allclose(nf.dequantize(q), expected[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["own-static", "own-int5", "rotated", "nvfp4-experts"])
def test_a_folder_gives_the_logits_that_it_gave(name):
    logits = nf.llm.load_model(RELEASED / "folders" / name)(TOKENS)[0, -1]
    assert relative_error(logits, np.load(RELEASED / "folders/logits.npz")[name]) < 1e-3
