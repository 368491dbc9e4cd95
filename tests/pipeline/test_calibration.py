import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import numfmt as nf
from numfmt.pipeline.calibration import budget, folding, layer_groups
from numfmt.pipeline.calibration.groups import Plan
from numfmt.pipeline.calibration.sensitivity import sensitivities
from numfmt.pipeline.calibration.student import Lesson, Student, last_hidden_states
from numfmt.ptq.distillation import divergence, no_moves
from tests.llm.tiny import TOKENS, VARIANTS, save_family, save_model
from tests.support import normal, relative_error


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "phi3"])
def test_folding_leaves_the_output_unchanged(name, tmp_path):
    folder = (
        save_model(tmp_path, **VARIANTS[name]) if name in VARIANTS else save_family(tmp_path, name)
    )
    model = nf.llm.load_model(folder)
    expected, before = model(TOKENS), layer_groups.tensors_of(model.layers[0])
    tensors, groups = before, [g for g in layer_groups.groups_of(model.config, 0) if g.producer]
    for group in groups:
        origins = folding.sources(group, tensors[group.weights[0]].shape[1])
        scales = np.exp(normal(origins.max() + 1))[origins]
        tensors = folding.with_scales(tensors, {}, group, scales, model.config)[0]
    rotated = folding.with_rotation(tensors, {}, groups[1])[0]
    assert all(relative_error(tensors[w], before[w]) > 0.1 for s in groups for w in s.weights)
    assert relative_error(*(each[groups[1].weights[0]] for each in (rotated, tensors))) > 0.1
    model.layers[0] = layer_groups.with_tensors(model.layers[0], rotated)
    assert relative_error(model(TOKENS), expected) < 1e-5


def test_output_hessians_follow_what_is_folded(tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    tensors = layer_groups.tensors_of(model.layers[0])
    first, second = layer_groups.groups_of(model.config, 0)[:2]
    gradients, scales = normal(9, 64), np.exp(normal(16))[second.sources]
    expected = gradients @ layer_groups.joined(tensors, first.weights)  # at the input, so it stays
    hessians = {first.layers: jax.numpy.asarray(gradients.T @ gradients)}
    tensors, hessians = folding.with_scales(tensors, hessians, second, scales, model.config)
    tensors, hessians = folding.with_rotation(tensors, hessians, second)
    w = layer_groups.joined(tensors, first.weights)
    assert relative_error(w.T @ hessians[first.layers] @ w, expected.T @ expected) < 1e-5


def test_the_students_gradient_is_the_whole_models(tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    results, name = [*map(layer_groups.tensors_of, model.layers)], "mlp.up_proj.weight"
    q = results[0][name] = nf.quantize(results[0][name], nf.Scheme("int3"))
    learner = Student(model, results, {}, Plan((), {}))
    lesson = Lesson(TOKENS[0], last_hidden_states(model, TOKENS, int)[0])

    def kl(moves):
        small = nnx.clone(model)
        small.layers[0].mlp.up_proj.kernel.set_value((nf.dequantize(q) * jax.numpy.exp(moves)).T)
        return divergence(model(TOKENS), small(TOKENS))[0, :-1].mean()

    loss, expected = jax.jit(jax.value_and_grad(kl))(np.zeros((48, 1), "f"))
    found = learner.gradient(no_moves(learner.params), lesson)
    assert relative_error(found.blocks[0][name], expected) < 1e-3
    assert learner.loss(learner.params, [lesson]) == pytest.approx(float(loss), rel=1e-3)


@pytest.mark.parametrize("whole_vocabulary", [False, True])
def test_sensitivities_predict_the_kl_of_noise(whole_vocabulary, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    windows = TOKENS.repeat(24, 0)
    predicted = sensitivities(model, windows, int, whole_vocabulary).tokens[0, 1].mean(0)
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


@pytest.mark.parametrize("wrong_by", [0.4, 1, 3])
def test_a_kl_limit_is_met_by_measurement_however_wrong_the_estimate(wrong_by, monkeypatch):
    monkeypatch.setattr(budget, "_STEPS", 1024)
    rng, rows = np.random.default_rng(0), np.arange(40)
    sizes = rng.integers(50, 99, (40, 1)) * np.arange(2, 8)
    costs = rng.random((40, 1)) / 4.0 ** np.arange(2, 8)

    def measure(chosen):
        return wrong_by * costs[rows, chosen].sum()

    assert 0.085 <= measure(budget.measured_within(costs, sizes, 0.1, measure)) <= 0.1
    assert budget.measured_within(costs, sizes, 99, measure) == [0] * 40
    with pytest.raises(ValueError, match="of the finest schemes"):
        budget.measured_within(costs, sizes, 1e-9, measure)
