"""Each setting of another tool's config is honoured, or refused by its name."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import numfmt as nf
from tests.checkpoints.files import int4_layer, save_folder
from tests.support import normal

load = nf.checkpoints.load
CODES = np.random.default_rng(0).integers(-128, 128, (16, 64), np.int8)
FP8 = {"a.weight": normal(16, 64).astype(ml_dtypes.float8_e4m3fn), "a.weight_scale": np.float32(2)}
GPTQ = {f"a.{suffix}": tensor for suffix, tensor in int4_layer("gptq")[0].items()}


def group(*targets, **weights):
    return {"targets": targets, "weights": {"type": "int", "num_bits": 8, **weights}}


def compressed(*groups, **settings):
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    return config | {"config_groups": named} | settings


def hadamard(**settings):
    steps = [{"targets": ["a"], "location": "input"}]
    return {"config_groups": {"h": {"type": "hadamard", "apply": steps, **settings}}}


def int8_layer(stem, block):
    scale = np.abs(normal(16, 64 // block))
    return {f"{stem}.weight": CODES, f"{stem}.weight_scale": scale}, CODES * scale.repeat(block, 1)


def test_weight_only_int8_as_earlier_releases_wrote_it(tmp_path):
    tensors, expected = int8_layer("a", 64)
    config = compressed(group("Linear", strategy="channel"))
    np.testing.assert_array_equal(
        load(save_folder(tmp_path, tensors, config))["a.weight"], expected
    )


def test_a_name_wins_over_a_pattern_and_a_pattern_over_a_class(tmp_path):
    blocks = {"m.named": 8, "m.other": 16, "n": 32}
    layers = {stem: int8_layer(stem, block) for stem, block in blocks.items()}
    tensors = {name: t for stored, _ in layers.values() for name, t in stored.items()}
    groups = [group(t, group_size=n) for t, n in [("Linear", 32), ("re:m", 16), ("m.named", 8)]]
    for order in groups, groups[::-1]:
        found = load(save_folder(tmp_path, tensors, compressed(*order)))
        for stem, (_, expected) in layers.items():
            np.testing.assert_array_equal(found[f"{stem}.weight"], expected)


def test_gptq_reads_each_module_by_its_own_settings(tmp_path):
    (usual, config, a), (fine, _, b) = int4_layer("gptq"), int4_layer("gptq", group=16)
    wide = {"qweight": CODES.view(np.int32).T, "qzeros": np.full((2, 4), 0x7F7F7F7F, np.int32)}
    wide["scales"] = np.ones((2, 16), np.float16)
    layers = {"a": (usual, a), "m.up": (fine, b), "m.down": (wide, CODES.view(np.uint8) - 128.0)}
    config["dynamic"] = {r"+:.*\.down$": {"bits": 8, "desc_act": False}, "m": {"group_size": 16}}
    tensors = {f"{m}.{key}": t for m, (stored, _) in layers.items() for key, t in stored.items()}
    found = load(save_folder(tmp_path, tensors, config))
    for module, (_, expected) in layers.items():
        np.testing.assert_array_equal(found[f"{module}.weight"], expected)


@pytest.mark.parametrize(
    ("tool", "settings", "named"),
    [
        ("gptq", {"dynamic": {"a": {}, "-:a": {}}}, "dynamic"),
        ("gptq", {"dynamic": {"(": {}}}, "dynamic"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("awq", {"version": "GEMV"}, "version"),
        ("awq", {"modules_to_not_convert": ["a"]}, "modules_to_not_convert"),
        ("fp8", {"fmt": "e5m2"}, "fmt"),
        ("fp8", {"scale_fmt": "ue4m3"}, "scale_fmt"),
        ("fp8", {"activation_scheme": "other"}, "activation_scheme"),
        ("fp8", {"ignored_layers": ["a"]}, "ignored_layers"),
        ("modelopt", {"quant_algo": "FP8", "pre_quant_scale": True}, "pre_quant_scale"),
        ("modelopt", {"quant_algo": "FP8", "exclude_modules": ["a*"]}, "exclude_modules"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "quant_algo"),
        ("bitsandbytes", {"load_in_8bit": True}, "load_in_8bit"),
        ("bitsandbytes", {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type"),
        ("bitsandbytes", {"bnb_4bit_quant_storage": "int4"}, "bnb_4bit_quant_storage"),
        ("", compressed(group("Linear"), ignore=["re:a"]), "ignore"),
        ("fp8", {"later_setting": 2}, "later_setting"),
        ("gptq", {"later_setting": "on"}, "later_setting"),
        ("gptq", {"dynamic": {"a": {"later_setting": True}}}, "later_setting"),
        ("gptq", {"data_type": "mx_fp"}, "data_type"),
        ("modelopt", {"quantized_layers": {"a": {"quant_algo": "FP8", "later": 1}}}, "later"),
        ("", compressed(group("Linear"), later_setting=[1]), "later_setting"),
        ("", compressed(group("Linear") | {"later_setting": 1}), "later_setting"),
        ("", compressed(group("Linear"), transform_config=hadamard(later=1)), "later"),
        ("", compressed(group("b")), "config_groups"),
        ("", compressed(["Linear"]), "preset"),
        ("", compressed(group("Linear"), format="dense"), "format='dense'"),
        ("", compressed(group("Linear", dynamic=True)), "dynamic"),
        ("", compressed(group("Linear", rotated=True)), "rotated"),
        ("", compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tool, settings, named, tmp_path):
    tensors = {"gptq": GPTQ, "awq": GPTQ, "": int8_layer("a", 64)[0]}.get(tool, FP8)
    with pytest.raises(ValueError, match=named) as caught:
        load(save_folder(tmp_path, tensors, {"quant_method": tool} | settings))
    assert named in str(caught.value).rpartition(str(tmp_path))[2]


def test_an_unknown_setting_that_is_off_changes_nothing(tmp_path):
    config = {"quant_method": "fp8", "later": None, "other": False, "layers": []}
    expected = FP8["a.weight"].astype(np.float32) * 2
    np.testing.assert_array_equal(load(save_folder(tmp_path, FP8, config))["a.weight"], expected)


def test_the_index_says_which_copy_of_a_tensor_is_current(tmp_path):
    for current in 1, 2:
        for shard in 1, 2:
            tensors = {"a": np.float32([shard]), f"b{shard}": normal(1)}
            save_file(tensors, tmp_path / f"{shard}.safetensors")
        places = {"a": current, "b1": 1, "b2": 2}
        index = {"weight_map": {name: f"{n}.safetensors" for name, n in places.items()}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        assert load(tmp_path)["a"] == current


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    (save_folder(tmp_path, FP8, None) / name).write_text(pointer)
    with pytest.raises(ValueError, match=f"{name} is only a Git LFS pointer"):
        load(tmp_path)
