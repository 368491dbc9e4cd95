"""Other tools load what we write, or raise, and the report says which.

`make interop` checks these answers against transformers itself.
"""

import dataclasses
import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import numfmt as nf
from numfmt.checkpoints import exporting
from numfmt.checkpoints.conventions import loaders
from numfmt.llm.models import ARCHITECTURES
from tests.checkpoints.files import save_folder
from tests.llm.tiny import TOKENS, save_family, save_model
from tests.support import normal, relative_error

SHORT = {"windows": 2, "length": 16}


def written(source, scheme, **options):
    """Gives the report and the `quantization_config`."""
    out = source.with_name("out")
    report = nf.quantize_checkpoint(
        source, out, scheme, **{"method": "rtn", "score": False, "force": True} | options
    )
    return report, json.loads((out / "config.json").read_bytes())["quantization_config"]


def loading(report):
    return {name for name, answer in report.loaders.items() if answer["loads"]}


def transformers_raises(config):
    return "quant_method" not in config or config["quantization_status"] != "compressed"


def named_model(folder, shapes, model_type="other"):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return save_folder(folder, {f"{n}.weight": normal(*s) for n, s in shapes.items()}, None)


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [
        ("int8", {"embeddings": "int8"}, "Quantized embeddings"),
        ("nf4", {}, "this form of nf4"),
        ("int5", {}, "short last block"),
        ("fp8", {"activations": "int8"}, "vLLM would not round these layers' inputs to int8"),
    ],
)
def test_our_own_convention_makes_transformers_raise(scheme, options, cause, tmp_path):
    report, config = written(save_model(tmp_path / "a"), scheme, **options)
    assert transformers_raises(config) and not loading(report) and cause in str(report)
    assert len(report.quantized) >= 14
    assert isinstance(nf.llm.load_model(report.output).layers[0].mlp.up_proj, nf.nn.QuantizedLinear)


@pytest.mark.parametrize(
    ("scheme", "activations", "expected"),
    [
        ("int4", None, {"transformers", "vLLM"}),
        ("int8", None, {"transformers", "vLLM"}),
        ("nvfp4", None, {"vLLM"}),
        ("fp8", None, {"transformers"}),
        ("fp8-tensor", None, {"transformers"}),
        ("fp8-block", None, set()),
        ("fp8", "fp8", {"vLLM"}),
        ("int8", "int8", {"vLLM"}),
    ],
)
def test_the_report_says_who_loads_experts(scheme, activations, expected, tmp_path):
    report, config = written(
        save_family(tmp_path / "a", "mixtral"), scheme, activations=activations
    )
    assert loading(report) == expected
    assert transformers_raises(config) == ("transformers" not in expected)
    assert ("vLLM 0.36 does not load" in str(report)) == ("vLLM" not in expected)


def test_vllm_refuses_static_int8_experts_and_rotated_layers_with_a_bias():
    def vllm(module, **contents):
        schemes = {module: nf.get_scheme("int8")}
        folder = loaders.Contents("compressed-tensors", schemes, model_type="llama", **contents)
        return loaders.answers(folder)["vLLM"].outcome

    static = {"activations": nf.get_scheme("int8", block="tensor"), "static": True}
    assert (vllm("a", **static), vllm("mlp.experts.0.w1", **static)) == ("loads", "raises")
    assert vllm("a", rotated=["a"], biased=["b"]) == "loads"
    assert vllm("a", rotated=["a"], biased=["a"]) == "raises"


def test_int8_with_fp8_activations_is_kept_from_the_int8_kernel_of_vllm(tmp_path):
    report, config = written(save_model(tmp_path / "a"), "int8", activations="fp8")
    assert config["format"] == "pack-quantized" and loading(report) == {"transformers"}


def test_a_rotated_folder_with_biases_is_for_numfmt_alone(tmp_path):
    source = save_model(tmp_path / "a", intermediate_size=64, attention_bias=True, mlp_bias=True)
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][:, ::16] *= 8  # so that a rotation pays
    report, config = written(save_folder(source, tensors, None), "int4", rotate=True, **SHORT)
    assert report.rotated and transformers_raises(config) and not loading(report)
    assert "a layer that has a bias" in str(report)


def test_a_budget_gives_the_experts_of_a_block_one_scheme(tmp_path):
    source = save_family(tmp_path / "a", "mixtral")
    report, config = written(source, ["int4", "int8"], bits=7, **SHORT)
    by_block = [
        {scheme for name, scheme in report.quantized.items() if f"{index}.block_sparse" in name}
        for index in (0, 1)
    ]
    assert sorted(map(sorted, by_block)) == [["int4"], ["int8"]] and report.bits_per_weight <= 7
    assert loading(report) == {"vLLM"} and transformers_raises(config)


def test_a_tower_is_left_alone_and_dense_layers_are_found_under_other_names(tmp_path):
    tower, layer = "vision_tower.vision_model.encoder.layers.0.mlp.fc1", "language_model.model.0."
    shapes = {tower: (8, 48), layer + "up_proj": (8, 128), layer + "down_proj": (8, 200)}
    report, config = written(named_model(tmp_path / "a", shapes), "int4")
    assert [*report.quantized] == [f"{layer}up_proj.weight"] and report.schemes[0]["block"] == 128
    assert "tower" in report.left_alone[f"{tower}.weight"]

    def is_ignored(module):
        return any(re.match(each.removeprefix("re:"), module) for each in config["ignore"])

    assert is_ignored("model.vision_tower.encoder.layers.0.mlp.fc1")
    assert is_ignored("model.language_model.0.down_proj")
    assert not is_ignored("model.language_model.0.up_proj")


def test_the_report_states_the_conditions_of_loading(tmp_path):
    source = named_model(tmp_path / "a", {"up_proj": (8, 32)})
    remark = written(source, "mxfp4")[0].loaders["transformers"]["remark"]
    assert "dtype=bfloat16" in remark and "not for other" in remark
    (source / "config.json").unlink()
    assert not loading(written(source, "mxfp4")[0])


@pytest.mark.parametrize(
    ("model_type", "scheme", "raises"),
    [("hrm_text", "nvfp4", True), ("hrm_text", "fp8", False), ("zamba2", "fp8", True)],
)
def test_weights_that_transformers_splits_or_shares(model_type, scheme, raises, tmp_path):
    source = named_model(tmp_path / "a", {"gate_up_proj": (8, 32)}, model_type)
    report, config = written(source, scheme)
    assert transformers_raises(config) == raises == ("transformers" not in loading(report))


def test_a_model_that_is_only_a_tower_is_quantized(tmp_path):
    report, config = written(named_model(tmp_path / "a", {"vision_model.fc1": (8, 32)}), "int8")
    assert len(report.quantized) == 1 and "vision" not in str(config["ignore"])


def test_experts_that_are_partly_left_alone_make_both_raise(tmp_path):
    shapes = {"mlp.experts.0.up_proj": (40, 32), "mlp.experts.0.down_proj": (32, 40)}
    report, config = written(named_model(tmp_path / "a", shapes), "mxfp4")
    assert transformers_raises(config) and not loading(report)


def test_quantized_embeddings_go_with_static_activations(tmp_path):
    source = save_model(tmp_path / "a")
    report, _ = written(source, "int8", embeddings="int8", activations="int8", static=True, **SHORT)
    found, expected = (nf.llm.load_model(each)(TOKENS) for each in (report.output, source))
    assert relative_error(found, expected) < 0.2


@pytest.mark.parametrize(
    ("lost", "cause", "is_kept"),
    [("weight_scale", "so it is not written", False), ("norm.weight", "cannot read it back", True)],
)
def test_a_folder_that_does_not_read_back_is_an_error(lost, cause, is_kept, tmp_path, monkeypatch):
    shards = exporting._shards

    def lossy(groups):
        return shards({n: t for n, t in group.items() if not n.endswith(lost)} for group in groups)

    monkeypatch.setattr(exporting, "_shards", lossy)
    with pytest.raises(ValueError, match=cause):
        written(save_model(tmp_path / "a"), "int8", score=True, **SHORT)
    assert (tmp_path / "out").exists() == is_kept


def test_a_registered_architecture_keeps_its_axis_when_it_cannot_run(tmp_path, monkeypatch):
    def refused(_):
        raise ValueError("a setting is not supported")

    mine = dataclasses.replace(ARCHITECTURES["gpt2"], model_type="mine", config=refused)
    monkeypatch.setitem(ARCHITECTURES, "mine", mine)
    source = named_model(tmp_path / "a", {"h.0.mlp.c_fc": (32, 5)}, "mine")
    q = nf.checkpoints.load(written(source, "int8")[0].output)["h.0.mlp.c_fc.weight"]
    np.testing.assert_array_equal(q, nf.fake_quantize(normal(32, 5), "int8", axis=0))
