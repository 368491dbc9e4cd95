import itertools

import jax
import numpy as np
import pytest

import numfmt as nf
from numfmt.pipeline.calibration import budget, layer_groups
from numfmt.pipeline.calibration.sensitivity import sensitivities
from tests.llm.tiny import TOKENS, VARIANTS, save_family, save_model
from tests.support import normal, relative_error


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "phi3"])
def test_folding_scales_leaves_the_output_unchanged(name, tmp_path):
    folder = (
        save_model(tmp_path, **VARIANTS[name]) if name in VARIANTS else save_family(tmp_path, name)
    )
    model = nf.llm.load_model(folder)
    expected, before = model(TOKENS), layer_groups.tensors_of(model.layers[0])
    tensors, groups = before, [g for g in layer_groups.groups_of(model.config, 0) if g.producer]
    for group in groups:
        origins = layer_groups.sources(group, tensors[group.weights[0]].shape[1])
        scales = np.exp(normal(origins.max() + 1))[origins]
        tensors = layer_groups.folded(tensors, group, scales, model.config)
    assert all(relative_error(tensors[w], before[w]) > 0.1 for s in groups for w in s.weights)
    model.layers[0] = layer_groups.with_tensors(model.layers[0], tensors)
    assert relative_error(model(TOKENS), expected) < 1e-5


def test_sensitivities_predict_the_kl_of_noise(tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    windows = TOKENS.repeat(24, 0)
    predicted = sensitivities(model, windows, int)[0, 1].mean(0)
    # Noise in o_proj's outputs at one token, with the power of each output's weights.
    layer, token = model.layers[0].self_attn.o_proj, 2
    size = 0.02 * np.sqrt(np.square(layer.kernel[...]).mean(0))
    noise = np.zeros((64, 20, 32), np.float32)
    noise[:, token] = normal(64, 32) * size
    clean = jax.nn.log_softmax(model(TOKENS))
    layer.dot_general = lambda *a, **k: jax.lax.dot_general(*a, **k) + noise
    noisy = jax.nn.log_softmax(model(TOKENS.repeat(64, 0)))
    kl = (np.exp(clean) * (clean - noisy)).sum((1, 2)).mean()
    assert kl == pytest.approx(0.02**2 / 2 * predicted[token], rel=0.3)


def test_a_budget_is_spent_as_brute_force_would():
    rng = np.random.default_rng(0)
    costs, sizes = rng.random((6, 3)), rng.integers(10, 60, (6, 3))
    for allowed in sizes.min(1).sum() + np.array([0, 7.5, 40.5, 500]):
        plans = [(range(6), each) for each in itertools.product(range(3), repeat=6)]
        best = min(costs[plan].sum() for plan in plans if sizes[plan].sum() <= allowed)
        found = range(6), budget.cheapest_within(costs, sizes, allowed)
        assert sizes[found].sum() <= allowed and costs[found].sum() == pytest.approx(best)
