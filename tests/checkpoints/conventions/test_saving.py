import json
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import numfmt as nf
from numfmt.checkpoints import load, loose, save
from tests.support import normal

RELEASED = Path(__file__).parents[1] / "released"


def every_kind():
    w = normal(5, 35)
    lossless = [nf.lossless.compress(jnp.bfloat16(normal(8, 256)), k) for k in ("fixed", "tiered")]
    five_bits = nf.Scheme(nf.FloatFormat(2, 2, specials="finite"), block=7, scale_format="fp16")
    codes, order = np.arange(8)[None], np.arange(8)[::-1]
    return {
        **{name: nf.quantize(w, name) for name in ("int4", "mxfp6", "nf4", "fp8-block", "bf16")},
        "transposed": nf.quantize(w, five_bits).T,
        "stack": jax.vmap(lambda w: nf.quantize(w, "nvfp4"))(np.stack([w, 2 * w])),
        "permuted": nf.QArray.from_codes(codes, np.float32([[2]]), "int8", permutation=order),
        "scalar": nf.quantize(np.float32(3), "fp8"),
        "fixed": lossless[0].T,
        "tiered": nf.lossless.stack(lossless[1:] * 2),
        "int4:codes": np.float64(w).T,
        "step": np.int64(2**40),
        "empty": np.zeros((0, 3), bool),
        "e3m4": w.astype(ml_dtypes.float8_e3m4),
        "payloads": np.uint16([0x7FC1, 0x8000, 1]).view(ml_dtypes.bfloat16),
    }


def decoded(tensor):
    if isinstance(tensor, nf.lossless.Compressed):
        return np.asarray(nf.lossless.decompress(tensor))
    return np.asarray(nf.dequantize(tensor) if isinstance(tensor, nf.QArray) else tensor)


def bits(array):
    array = np.asarray(array)
    return array.dtype, array.shape, array.tobytes()


def test_everything_loads_back_bit_for_bit(tmp_path):
    tensors = every_kind()
    save(tmp_path / "a b.safetensors", tensors)
    loaded = load(tmp_path / "a b.safetensors")
    assert jax.tree.structure(loaded) == jax.tree.structure(tensors)
    assert [*map(bits, jax.tree.leaves(loaded))] == [*map(bits, jax.tree.leaves(tensors))]


def test_format_version_1_opens():
    loaded, expected = load(RELEASED / "v1.safetensors"), np.load(RELEASED / "v1-decoded.npz")
    assert sorted(loaded) == sorted(expected)
    for name, tensor in loaded.items():
        assert decoded(tensor).tobytes() == expected[name].tobytes(), name


def test_nothing_is_replaced_without_force_or_by_a_failure(tmp_path):
    path = tmp_path / "a.safetensors"
    save(path, {"a": np.arange(3)})
    with pytest.raises(FileExistsError, match="force"):
        save(path, {"b": np.arange(3)})
    prepared = nf.prepare(nf.quantize(normal(4, 32), "int8").T)
    for value in prepared, "text", np.array([None]):
        with pytest.raises(TypeError, match="b is a"):
            save(path, {"b": value}, force=True)
    assert [*load(path)] == ["a"] and [*tmp_path.iterdir()] == [path]
    save(path, {}, force=True)
    assert load(path) == {}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 4', '"version": 5', "format version 5"),
        ('"block": 32', '"block": 16', r"w in .*scales have shape \(4, 2\)"),
        ('"w:scale"', '"w:other"', "lacks the tensor w:other"),
        ('"quantized"', '"sparse"', "malformed"),
    ],
)
def test_a_changed_description_is_refused(old, new, cause, tmp_path):
    path = tmp_path / "a.safetensors"
    save(path, {"w": nf.quantize(normal(4, 64), "mxfp4")})
    with safe_open(path, "numpy") as file:
        description = file.metadata()["numfmt"]
    assert json.loads(description)["version"] == 4
    arrays = {name: read() for name, read in loose.readers(path).items()}
    save_file(arrays, path, {"numfmt": description.replace(old, new)})
    with pytest.raises(ValueError, match=cause):
        load(path)
