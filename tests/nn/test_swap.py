import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import numfmt as nf
from tests.support import normal, relative_error


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(32, 32, bias_init=nnx.initializers.ones, rngs=rngs)
        self.tied = self.first
        self.heads = nnx.Dict({"out": nnx.Linear(32, 4, use_bias=False, rngs=rngs)})

    def __call__(self, x):
        return self.heads["out"](self.tied(nnx.relu(self.first(x))))


def rounded(w, scheme, axis):
    return np.asarray(nf.fake_quantize(w[...], scheme, axis), np.float64)


def test_every_linear_is_swapped_and_the_original_is_unchanged():
    model, x = Net(), normal(3, 32)
    quantized = nf.nn.quantize_model(model, "nvfp4")
    assert type(model.first) is nnx.Linear and quantized.tied is quantized.first
    first, out = (rounded(layer.kernel, "nvfp4", 0) for layer in (model.first, model.heads["out"]))
    expected = (np.maximum(x @ first + 1, 0) @ first + 1) @ out
    assert relative_error(nnx.jit(Net.__call__)(quantized, x), expected) < 1e-4


def test_a_filter_and_quantized_activations():
    model, x = Net(), normal(3, 32)
    quantized = nf.nn.quantize_model(
        model, "int8", where=lambda path: path == "heads/out", activations="mxfp4"
    )
    assert type(quantized.first) is nnx.Linear
    expected = rounded(x, "mxfp4", -1) @ rounded(model.heads["out"].kernel, "int8", 0)
    assert relative_error(quantized.heads["out"](x), expected) < 1e-6


def test_only_biases_are_left_to_train():
    gradients = nnx.grad(lambda model: model(normal(3, 32)).sum())(
        nf.nn.quantize_model(Net(), "int4")
    )
    (bias,) = jax.tree.leaves(gradients)
    assert bias.shape == (32,) and bias.any()


def test_layers_stacked_for_a_scan():
    stack = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    run = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    expected = x = normal(2, 32)
    for kernel in stack.kernel[...]:
        expected = expected @ rounded(kernel, "nvfp4", 0)
    assert (
        relative_error(run(jnp.asarray(x), nf.nn.quantize_model(stack, "nvfp4")), expected) < 1e-4
    )


def test_nothing_is_skipped_in_silence():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.warns(UserWarning, match="layers/1 has its own product"):
        nf.nn.quantize_model(nnx.Sequential(Net(), Doubled(4, 4, rngs=nnx.Rngs(0))), "int8")
    with pytest.raises(ValueError, match="that `where` accepts"):
        nf.nn.quantize_model(Net(), "int8", where=lambda *_: False)


def test_lossless_layers_are_exact_and_smaller():
    model = nnx.Sequential(nnx.Linear(256, 64, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    swapped, x = nf.nn.quantize_model(model, "lossless"), normal(2, 256)
    assert relative_error(swapped(x), model(x)) < 1e-6
    assert swapped.layers[0].kernel.get_value().nbytes < 0.7 * 2 * 256 * 64


def test_a_w8a8_layer_keeps_its_value_and_gradient(request):
    def run():
        layer = nf.nn.QuantizedLinear(
            nf.quantize(normal(256, 512, seed=1), "int8").T, activations="int8"
        )
        y, pull_back = jax.vjp(layer, jnp.asarray(normal(3, 512)))
        return y, pull_back(y)[0], type(layer.kernel.get_value())

    *emulated, _ = run()
    request.getfixturevalue("as_on_a_gpu")
    *native, kept = run()
    assert kept is nf.QArray and max(map(relative_error, native, emulated)) < 1e-5
