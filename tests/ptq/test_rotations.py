import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import numfmt as nf
from tests.support import normal, relative_error

W, X = normal(8, 96), normal(3, 96, seed=1)
W[:, 5] *= 30


def matrix(block, length):
    return np.kron(np.eye(length // block), scipy.linalg.hadamard(block)) / np.sqrt(block)


@pytest.mark.parametrize(
    ("length", "block", "used"), [(576, None, 64), (512, 256, 256), (7, None, 1)]
)
def test_hadamard_is_sylvesters_matrix(length, block, used):
    x = normal(2, length)
    assert relative_error(nf.ptq.hadamard(x, block), x @ matrix(used, length)) < 1e-6
    assert relative_error(nf.ptq.hadamard(x.T, block, axis=0), matrix(used, length) @ x.T) < 1e-6
    assert nf.ptq.hadamard(x.astype(jnp.bfloat16), block).dtype == jnp.bfloat16


@pytest.mark.parametrize("block", [0, 3, 64, 2.0])
def test_a_block_that_does_not_fit_is_refused(block):
    with pytest.raises(ValueError, match="power of two that divides the length 96"):
        nf.ptq.rotated(W, "int4", block=block)


def test_a_rotated_weight_stands_for_the_original(tmp_path):
    q = nf.ptq.rotated(W, "int4")
    values = nf.fake_quantize(nf.ptq.hadamard(W), "int4") @ matrix(32, 96)
    assert q.rotation == 32 and q.nbytes == nf.quantize(W, "int4").nbytes
    assert relative_error(values, W) < 0.8 * relative_error(nf.fake_quantize(W, "int4"), W)
    assert nf.error_report(W, q).sqnr_db == pytest.approx(
        -20 * np.log10(relative_error(values, W)), 1e-3
    )
    nf.checkpoints.save(tmp_path / "q.safetensors", {"q": q})
    forms = [
        (nf.checkpoints.load(tmp_path / "q.safetensors")["q"], values),
        (jax.jit(lambda q: q.T)(q)[:, 2:5], values.T[:, 2:5]),
        (nf.stack([q, q])[1], values),
        (nf.concatenate([q, q]), np.vstack([values, values])),
        (q.reshape(8, 3, 32), values.reshape(8, 3, 32)),
    ]
    for form, expected in forms:
        assert relative_error(nf.dequantize(form), expected) < 1e-6
    for w in q.T, nf.prepare([q.T[:, :3], q.T[:, 3:]]):
        assert relative_error(nf.matmul(X, w, "xla"), X @ values.T) < 1e-5
    assert relative_error(jax.grad(lambda x: (x @ q.T).sum())(X)[0], values.sum(0)) < 1e-5
    assert relative_error(nf.nn.QuantizedEmbed(q)(jnp.array([3])), values[3:4]) < 1e-5
    for mistake in lambda: q[:, :32], lambda: nf.stack([q, nf.quantize(W, "int4")]):
        with pytest.raises(ValueError, match="rotated"):
            mistake()


def test_activations_are_rounded_after_their_rotation():
    q = nf.ptq.rotated(W, "int8")
    rounded = nf.fake_quantize(nf.ptq.hadamard(X), "int8") @ matrix(32, 96)
    layer = nf.nn.QuantizedLinear(q.T, activations="int8")
    assert relative_error(layer(X), rounded @ nf.dequantize(q).T) < 1e-5
    x = nf.quantize(X, "int8")
    assert relative_error(nf.matmul(x, q.T), nf.dequantize(x) @ nf.dequantize(q).T) < 1e-3
