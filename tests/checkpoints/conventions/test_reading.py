import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.formats.registry import NF4
from tests.checkpoints.files import VECTORS, int4_layer, save_folder, vector
from tests.llm.tiny import TOKENS, save_model
from tests.support import normal, relative_error

load = nf.checkpoints.load
Type = gguf.GGMLQuantizationType


def prefixed(stored, stem="layer."):
    return {stem + suffix: tensor for suffix, tensor in stored.items()}


@pytest.mark.parametrize("name", VECTORS)
def test_a_peers_file_decodes_as_the_peer_does(name):
    path, file = vector(name)
    (q,) = (each for each in load(path).values() if isinstance(each, nf.QArray))
    expected = file["expected"]
    values = np.asarray(nf.dequantize(q)).reshape(expected.shape)
    if "compressed_tensors" in name:
        values = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    elif "int4" in name:
        values = values.astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(values, expected, rtol=0, atol=2.0**-126)
    if not name.startswith("zero"):
        x = normal(1, q.shape[-1])
        assert relative_error(nf.matmul(x, q.mT).reshape(1, -1), x @ expected.T) < 0.005


@pytest.mark.parametrize("tool", ["gptq", "gptq_v2", "awq"])
def test_int4_folders(tool, tmp_path):
    stored, config, expected = int4_layer(tool)
    tensors = load(save_folder(tmp_path, prefixed(stored), config))
    assert [*tensors] == ["layer.weight"]
    np.testing.assert_array_equal(nf.dequantize(tensors["layer.weight"]), expected)


def test_an_old_export_with_its_own_file_names_as_windows_saves_them(tmp_path):
    stored, config, expected = int4_layer("gptq")
    save_folder(tmp_path, prefixed(stored), None)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit.safetensors")
    text = json.dumps({key: config[key] for key in ("bits", "group_size")}, indent=1)
    (tmp_path / "quantize_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(nf.dequantize(load(tmp_path)["layer.weight"]), expected)


def test_parts_may_lie_in_different_shards(tmp_path):
    stored, config, expected = int4_layer("awq")
    (save_folder(tmp_path, {}, config) / "model.safetensors").unlink()
    places = {f"layer.{suffix}": f"{suffix}.safetensors" for suffix in stored}
    for name, tensor in prefixed(stored).items():
        save_file({name: np.ascontiguousarray(tensor)}, tmp_path / places[name])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_array_equal(nf.dequantize(load(tmp_path)["layer.weight"]), expected)
    save_file({}, tmp_path / "scales.safetensors")
    with pytest.raises(ValueError, match=r"lacks layer\.scales, which its index puts in scales"):
        load(tmp_path)


@pytest.mark.parametrize("storage", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize("has_config", [True, False])
def test_nf4_blocks_that_cross_rows_in_any_storage_type(storage, has_config, tmp_path):
    rng = np.random.default_rng(0)
    codes, absmax = rng.integers(0, 16, 4 * 48, np.uint8), np.float32([1, 2, 3])
    state = json.dumps({"shape": [4, 48], "blocksize": 64}).encode()
    codes[:8] = 15  # these bytes are a NaN in any float type
    stored = {"": (codes[::2] << 4 | codes[1::2]).view(storage)[:, None], ".absmax": absmax}
    config = {"quant_method": "bitsandbytes", "bnb_4bit_quant_storage": storage}
    stored[".quant_map"] = np.float32(NF4.values)
    stored[".quant_state.bitsandbytes__nf4"] = np.frombuffer(state, np.uint8)
    q = load(save_folder(tmp_path, prefixed(stored, "a.weight"), config if has_config else None))[
        "a.weight"
    ]
    expected = stored[".quant_map"][codes] * absmax.repeat(64)
    np.testing.assert_array_equal(nf.dequantize(q), expected.reshape(4, 48))


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({}, {"quant_method": "hqq"}, r"layer\.qweight.*'hqq' is unknown"),
        ({}, {"checkpoint_format": "marlin"}, "no known convention of gptq marlin"),
        ({}, {"bits": 3}, "with 3 bits"),
        ({}, {"group_size": 16}, r"scales has shape \(2, 16\).*per 16.*\(4, 16\)"),
        ({}, {"group_size": "32"}, "block must be"),
        ({}, {"transform_config": {"a": 1}}, "transform_config"),
        ({}, None, "no quantization_config"),
        ({"scales": None}, {}, r"layer\.weight.*lacks the tensor layer\.scales"),
        ({"g_idx": None}, {}, r"lacks the tensor layer\.g_idx"),
        ({"g_idx": np.zeros(64, np.int32)}, {}, "32 inputs to each group"),
        ({"qweight": None}, {}, r"layer\.scales.*weight is missing"),
        ({"scales": np.ones((2, 16), np.int16)}, {}, "scales is I16"),
        ({"weight": normal(16, 64)}, {}, "both dense and quantized"),
    ],
)
def test_a_fault_is_refused_with_its_cause(tensors, config, cause, tmp_path):
    stored, right, _ = int4_layer("gptq")
    stored = {key: each for key, each in (stored | tensors).items() if each is not None}
    with pytest.raises(ValueError, match=cause):
        load(save_folder(tmp_path, prefixed(stored), None if config is None else right | config))


def stream_of_words(fields, bits):
    """Packs each row as one long integer, with its first field lowest."""
    numbers = (sum(int(field) << bits * i for i, field in enumerate(row)) for row in fields)
    size = 4 * -(-fields.shape[1] * bits // 32)
    return np.stack([np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers])


@pytest.mark.parametrize(("bits", "symmetric"), [(2, True), (3, False), (5, True), (7, False)])
def test_compressed_tensors_integers_of_any_width(bits, symmetric, tmp_path):
    rng, half = np.random.default_rng(0), 2 ** (bits - 1)
    codes, scale = rng.integers(-half, half, (9, 80)), np.abs(normal(9, 5))
    zeros = rng.integers(-half, half, scale.shape) * (not symmetric)
    stored = {"packed": stream_of_words(codes + half, bits), "scale": scale}
    stored["shape"] = np.array(codes.shape)
    if not symmetric:
        stored["zero_point"] = stream_of_words(zeros.T + half, bits).T
    weights = {"num_bits": bits, "symmetric": symmetric, "group_size": 16}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    q = load(save_folder(tmp_path, prefixed(stored, "a.weight_"), config))["a.weight"]
    expected = np.float32(codes - zeros.repeat(16, 1)) * scale.repeat(16, 1)
    np.testing.assert_array_equal(nf.dequantize(q), expected)
    stored["packed"] = np.pad(stored["packed"], [(0, 0), (0, 1)])
    with pytest.raises(ValueError, match="a stream with no gaps"):
        load(save_folder(tmp_path, prefixed(stored, "a.weight_"), config))


def test_truncated_files_and_pickles_are_refused(tmp_path):
    path = save_folder(tmp_path, {"a": normal(8), "b": normal(8)}, None) / "model.safetensors"
    whole = path.read_bytes()
    for length, cause in (-4, "truncated, at the tensor b"), (20, "truncated, in its header"):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=cause):
            load(path)
    path.rename(tmp_path / "pytorch_model.bin")
    for source in tmp_path, tmp_path / "pytorch_model.bin":
        with pytest.raises((ValueError, FileNotFoundError), match="is a pickle"):
            load(source)


def test_safetensors_under_a_pickles_name_are_read(tmp_path):
    save_file({"a": normal(8)}, tmp_path / "weights.bin")
    np.testing.assert_array_equal(load(tmp_path / "weights.bin")["a"], normal(8))


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gguf(tmp_path):
    w = normal(2, 3, 64)
    stored = {f"{k.name}.weight": (gguf.quantize(w, k), k) for k in (Type.Q4_0, Type.MXFP4)}
    stored |= {k.name: (gguf.quantize(w[0, 0], k), k) for k in (Type.Q8_0, Type.BF16, Type.F16)}
    payload = np.random.default_rng(0).integers(0, 128, (2, 3, 36), np.uint8)
    payload[0, 0, 0] = 0x7F
    stored["nv.weight"] = payload, Type.NVFP4
    expected = {name: gguf.dequantize(*each) for name, each in stored.items()}
    stored["nv.scale"] = np.float32([0.5, 4]), None
    expected["nv.weight"] *= stored["nv.scale"][0][:, None, None]
    stored["odd.weight"] = np.zeros((2, 292), np.uint8), Type.Q8_K
    path = write_gguf(tmp_path / "a.gguf", stored)

    tensors = load(path, where=lambda name: name != "odd.weight")
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        values = nf.dequantize(tensor) if isinstance(tensor, nf.QArray) else tensor
        np.testing.assert_array_equal(np.float32(values), expected[name])
    with pytest.raises(ValueError, match=r"odd\.weight.*Q8_K"):
        load(path)
    whole = path.read_bytes()
    for length, cause in (-64, r"truncated, at the tensor odd\.weight"), (40, "truncated"), (0, ""):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"as GGUF.*{cause}"):
            load(path)


def test_a_gptq_model_runs(tmp_path):
    dense, packed = (save_model(tmp_path / name, intermediate_size=64) for name in "ab")
    plain = load_file(dense / "model.safetensors")
    tensors = dict(plain)
    for seed, name in enumerate(name for name in plain if "_proj" in name):
        stored, config, plain[name] = int4_layer("gptq", plain[name].shape, 16, seed)
        tensors |= prefixed(stored, name.removesuffix("weight"))
        del tensors[name]
    save_folder(packed, tensors, config)
    expected = nf.llm.load_model(save_folder(dense, plain, None))(TOKENS)
    model = nf.llm.load_model(packed)
    assert isinstance(model.layers[1].mlp.up_proj, nf.nn.QuantizedLinear)
    assert relative_error(model(TOKENS), expected) < 1e-4
    np.testing.assert_array_equal(nf.llm.load_model(packed, dense=True)(TOKENS), expected)


def test_a_static_input_scale_is_used(tmp_path):
    tensors = load_file(save_model(tmp_path) / "model.safetensors")
    stem, fp8 = "model.layers.0.mlp.up_proj.", ml_dtypes.float8_e4m3fn
    w = tensors[stem + "weight"] = tensors[stem + "weight"].astype(fp8)
    tensors |= {stem + "weight_scale": np.float32(2), stem + "input_scale": np.float32(2**-8)}
    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    layer = nf.llm.load_model(save_folder(tmp_path, tensors, config)).layers[0].mlp.up_proj
    x = normal(5, 32)
    rounded = np.clip(x * 2**8, -448, 448).astype(fp8).astype(np.float32) * 2**-8
    assert relative_error(layer(x), rounded @ (2 * w.astype(np.float32).T)) < 1e-5
    del tensors[stem + "input_scale"]
    with pytest.raises(ValueError, match="has no input scale"):
        nf.llm.load_model(save_folder(tmp_path, tensors, config))
