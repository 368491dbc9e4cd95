"""A real model. These tests download 270 MB once, and skip if the hub cannot be reached."""

import json

import jax
import numpy as np
import pytest

import numfmt as nf
from numfmt.llm.text.windows import text_windows
from numfmt.pipeline.in_memory import block_kernels
from tests.support import shared

pytestmark = pytest.mark.model
NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def model():
    try:
        return nf.llm.load_model(NAME)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def test_token_losses_match_transformers(model):
    reference = json.loads(shared("quality/smollm2-135m-reference.json").read_bytes())
    window = text_windows(shared("quality/wikitext2-test.txt"), nf.llm.load_tokenizer(NAME), 1, 512)
    assert window[0].tolist() == reference["first_window_token_ids"]
    losses = -jax.nn.log_softmax(model(window)[0])[np.arange(511), window[0, 1:]]
    np.testing.assert_allclose(losses, reference["first_window_nll"], atol=1e-3)


@pytest.mark.thorough
def test_search_takes_a_quarter_off_the_nvfp4_error(model):
    errors = {"absmax": 0, "search": 0}
    for kernel in block_kernels(model)[::11]:
        w = kernel.T.astype(np.float32)
        for rule in errors:
            errors[rule] += np.square(
                nf.fake_quantize(w, nf.get_scheme("nvfp4", scale=rule)) - w
            ).sum()
    assert errors["search"] / errors["absmax"] <= 0.75
