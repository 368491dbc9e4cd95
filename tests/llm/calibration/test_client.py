"""A decoder as the engine's client: its folds, its gradients and its experts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import numfmt as nf
from numfmt.calibration import GPTQ, Needs, Pass, TokenWeights, folding
from numfmt.calibration.engine import Calibration
from numfmt.calibration.methods import passes_of, rotating_online
from numfmt.calibration.network import Precisions
from numfmt.calibration.results import BlockResult, Store
from numfmt.llm.calibration.network import LanguageModel
from numfmt.llm.calibration.tensors import tensors_of, with_tensors
from numfmt.ptq.distillation import divergence, no_moves
from numfmt.reporting import stages
from tests.llm.tiny import TOKENS, VARIANTS, save_family, save_model
from tests.support import normal, relative_error


def loaded(name, folder):
    saved = save_model(folder, **VARIANTS[name]) if name in VARIANTS else save_family(folder, name)
    return nf.llm.load_model(saved, dense=True)


def network_of(model, windows=TOKENS):
    return LanguageModel(model, windows, Store(), stages(None))


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "phi3", "mixtral"]
)
def test_folding_leaves_the_output_unchanged(name, tmp_path):
    model = loaded(name, tmp_path)
    expected, block = model(TOKENS), network_of(model).blocks[0]
    tensors, groups = dict(block.tensors), [group for group in block.groups if group.fold]
    for group in groups:
        count, _, width = group.shape(tensors)
        count = 1 if folding.shares_scales(block.groups, group, tensors) else count
        sources = folding.sources_of(group, width)
        scales = np.exp(normal(count, sources.max() + 1))[:, sources]
        folding.fold_scales(block.groups, group, jnp.asarray(scales), tensors, {})
    rotated = dict(tensors)
    folding.fold_rotation(block.groups, groups[1], rotated, {})
    for weight in (weight for group in groups for weight in group.weights):
        assert relative_error(tensors[weight], block.tensors[weight]) > 0.1
    assert relative_error(*(each[groups[1].weights[0]] for each in (rotated, tensors))) > 0.1
    model.layers[0] = with_tensors(model.layers[0], rotated)
    assert relative_error(model(TOKENS), expected) < 1e-5


def test_output_hessians_follow_what_is_folded(tmp_path):
    block = network_of(nf.llm.load_model(save_model(tmp_path))).blocks[0]
    (first, second, *_), tensors = block.groups, dict(block.tensors)
    gradients, scales = normal(9, 64), np.exp(normal(1, 16))[:, second.fold.sources]
    expected = gradients @ first.matrices(tensors)[0]  # at the input, so it stays
    hessians = {0: jnp.asarray(gradients.T @ gradients)[None]}
    folding.fold_scales(block.groups, second, jnp.asarray(scales), tensors, hessians)
    folding.fold_rotation(block.groups, second, tensors, hessians)
    w = first.matrices(tensors)[0]
    assert relative_error(w.T @ hessians[0][0] @ w, expected.T @ expected) < 1e-5


def test_the_students_gradient_is_the_whole_models(tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    network, name = network_of(model), "mlp.up_proj.weight"
    results = [BlockResult(block.tensors) for block in network.blocks]
    q = results[0].tensors[name] = nf.quantize(results[0].tensors[name], nf.Scheme("int3"))
    student, (example,) = network.student(results, {}, None), network.examples(TOKENS)

    def kl(moves):
        small = nnx.clone(model)
        small.layers[0].mlp.up_proj.kernel.set_value((nf.dequantize(q) * jnp.exp(moves)).T)
        return divergence(model(TOKENS), small(TOKENS))[0, :-1].mean()

    loss, expected = jax.jit(jax.value_and_grad(kl))(np.zeros((48, 1), "f"))
    found = student.gradient(no_moves(student.params), example)
    assert relative_error(found.blocks[0][name], expected) < 1e-3
    assert student.loss(student.params, [example]) == pytest.approx(float(loss), rel=1e-3)


@pytest.mark.parametrize("robust", [False, True])
def test_information_predicts_the_kl_of_noise(robust, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    network, passes = network_of(model, TOKENS.repeat(24, 0)), [TokenWeights(robust=robust)]
    found = Calibration(network, passes, Store(), stages(None)).gradients.of_block(0)
    predicted = np.mean(found.information[1], 0)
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


@dataclasses.dataclass(frozen=True, eq=False)
class Watching(Pass):
    seen: list = dataclasses.field(default_factory=list)

    @property
    def needs(self):
        return Needs(errors=True, output_hessian=True)

    def apply(self, layers):
        self.seen.append(layers)
        return layers


def test_experts_get_the_same_passes_as_other_layers(tmp_path):
    model, watching = loaded("mixtral", tmp_path), Watching()
    norm = "post_attention_layernorm.weight"
    tensors = tensors_of(model.layers[0])
    tensors[norm] *= np.exp(normal(32))  # Outlier channels give the rescaling something to do.
    model.layers[0] = with_tensors(model.layers[0], tensors)
    windows = np.random.default_rng(0).integers(0, 64, (4, 32))
    passes = watching, *rotating_online(passes_of("standard", None))
    network, scheme = network_of(model, windows), nf.get_scheme("int4", block=32)
    calibration = Calibration(network, passes, Store(), stages(None))
    result, _ = calibration.blocks(Precisions({(0, 2): scheme, (0, 3): scheme}), Store())
    first, second = watching.seen[:3], watching.seen[3:]
    for experts in first, second:
        assert sum(layers.samples for layers in experts) == 2 * windows.size  # two for each token
    assert all(layers.output_hessian.any() and len(layers.errors) == 2 for layers in second)
    before, router = network.blocks[0].tensors, "mlp.gate.weight"
    assert relative_error(result.tensors[router], before[router]) > 0.05  # it took the scales too

    def error(tensors):
        small = nnx.clone(model)
        small.layers[0] = with_tensors(small.layers[0], network.blocks[0].dense(tensors))
        return relative_error(small(windows), model(windows))

    plain = Calibration(network, [GPTQ()], Store(), stages(None))
    by_gptq, _ = plain.blocks(Precisions({(0, 2): scheme, (0, 3): scheme}), Store())
    assert error(result.tensors) < error(by_gptq.tensors)
