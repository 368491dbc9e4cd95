"""GGML's types, against the gguf package."""

import gguf
import jax
import numpy as np
import pytest

import numfmt as nf
from numfmt.checkpoints.conventions import ggml, ggml_blocks
from numfmt.testing import assert_bit_identical
from tests.checkpoints.conventions.test_reading import Type, write_gguf
from tests.support import assert_same_floats, normal, on_every_jax, relative_error


def random_rows(kind, rows=4, width=512):
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    return np.random.default_rng(0).integers(0, 256, (rows, width // values * size), np.uint8)


@pytest.mark.parametrize("kind", on_every_jax(ggml_blocks.BLOCKS, "Q5_K"))
def test_any_bytes_decode_as_in_gguf_and_are_written_back(kind, tmp_path):
    rows = random_rows(kind)
    (q,) = nf.checkpoints.load(write_gguf(tmp_path / "a.gguf", {"w": (rows, Type[kind])})).values()
    with np.errstate(all="ignore"):
        assert_same_floats(q, gguf.dequantize(rows, Type[kind]))
    assert q.nbytes == rows.nbytes
    np.testing.assert_array_equal(ggml.payload(q), rows)


def test_other_types_load_dense_and_say_so(tmp_path):
    rows = random_rows("IQ2_XXS") & 0x3F
    path = write_gguf(tmp_path / "a.gguf", {"w": (rows, Type.IQ2_XXS)})
    with pytest.warns(UserWarning, match="IQ2_XXS have no packed form"):
        assert_same_floats(nf.checkpoints.load(path)["w"], gguf.dequantize(rows, Type.IQ2_XXS))


@pytest.mark.parametrize(
    ("name", "bits", "error"), [("q2_k", 2.625, 0.31), ("q3_k", 3.4375, 0.16), ("q4_k", 4.5, 0.076)]
)
def test_nested_schemes(name, bits, error, tmp_path):
    w, x = normal(16, 512), normal(3, 512, seed=1)
    q = nf.quantize(w, name)
    values = gguf.dequantize(ggml.payload(q), Type[name.upper()])
    assert q.bits_per_weight == bits and relative_error(values, w) < error
    assert relative_error(nf.matmul(x, nf.prepare(q.T)), x @ values.T) < 1e-3
    if name == "q4_k":
        assert (
            relative_error(nf.matmul(x, nf.prepare([q.T, q.T], "xla"), "xla")[:, 16:], x @ values.T)
            < 1e-5
        )
        np.testing.assert_allclose(nf.nn.QuantizedEmbed(q)(np.arange(3)), values[:3], atol=1e-6)
        assert_same_floats(
            nf.concatenate([q[:2, 256:], q[:2, :256]], 1), np.roll(values[:2], 256, 1)
        )
        nf.checkpoints.save(tmp_path / "a", {"q": q})
        assert_bit_identical(nf.checkpoints.load(tmp_path / "a")["q"], q)
        w[0, 0], w[1] = np.inf, 0
        odd = np.asarray(nf.quantize(w, name))
        assert np.isnan(odd[0, :256]).all() and np.isfinite(odd[0, 256:]).all() and not odd[1].any()


def test_signed_scales_beat_the_reference_quantizer_and_gptq_beats_both():
    w, x = (
        normal(16, 256),
        normal(512, 8, seed=1) @ normal(8, 256, seed=2) + normal(512, 256, seed=3),
    )
    theirs = gguf.dequantize(gguf.quantize(w, Type.Q4_0), Type.Q4_0)
    assert relative_error(nf.quantize(w, "q4_0"), w) < 0.97 * relative_error(theirs, w)
    plain, solved = nf.quantize(w, "q4_k"), nf.ptq.gptq(w, x.T @ x, "q4_k")
    assert jax.tree.structure(plain) == jax.tree.structure(solved)
    errors = [relative_error(x @ np.asarray(q).T, x @ w.T) for q in (plain, solved)]
    assert errors[1] < 0.6 * errors[0]
