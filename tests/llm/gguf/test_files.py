"""A model's settings and tensors in a GGUF file. `make interop` runs such files in llama.cpp."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.checkpoints.containers import gguf_file
from numfmt.llm.gguf import metadata
from numfmt.llm.stored import StoredModel
from numfmt.llm.to_gguf import writing
from tests.llm.tiny import BASE, SHORT, TOKENS, VARIANTS, save_family, save_model
from tests.support import relative_error

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
LINEAR, YARN = {"rope_type": "linear", "factor": 8.0}, SHORT | {"rope_type": "yarn"}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8}


def described(**options):
    return metadata.described(nf.llm.Config.from_dict(BASE | options))


def written(source, out, scheme="fp16"):
    return nf.quantize_checkpoint(source, out, scheme, method="rtn", score=False)


def with_keys(path, architecture="llama", **keys):
    """A file with no tensors, whose keys are a tiny Llama's and these, with `__` for a dot."""
    usual = {key.removeprefix("llama."): value for key, value in described().fields.items()}
    del usual["general.architecture"]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (usual | {k.replace("__", "."): v for k, v in keys.items()}).items():
        name = key if key.startswith("split.") else f"{architecture}.{key}"
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_a_released_file_gives_its_logits():
    """Commit 8cd842d wrote it, with a bias that llama.cpp does not load, and gave these logits."""
    path = Path(__file__).with_name("released") / "qwen3.gguf"
    expected = [0.259316, -0.422364, -0.522301, -0.097804]
    np.testing.assert_allclose(nf.llm.load_model(path)(TOKENS)[0, -1, :4], expected, atol=2e-3)
    assert nf.llm.load_tokenizer(path).encode("a bé").ids == [2, 1, 3, 10]


@pytest.mark.parametrize("scaling", [LLAMA3, LINEAR, YARN])
def test_the_context_length_is_the_configs(scaling):
    fields, _, notes = described(max_position_embeddings=131072, rope_scaling=scaling)
    assert (fields["llama.context_length"], notes) == (131072, [])


def test_a_window_that_shortens_the_context_is_reported(tmp_path):
    report = written(save_model(tmp_path / "a", **VARIANTS["mistral"]), tmp_path / "b.gguf")
    assert gguf_file.header(tmp_path / "b.gguf").fields["llama.context_length"] == 5
    assert any("the window's 5 tokens, and not 64" in note for note in report.notes)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (VARIANTS["dynamic"], "rope_type dynamic"),
        ({"rope_scaling": YARN | {"attention_factor": 2.0}}, "rope_type yarn"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 2}, "no_rope_layers"),
        (GEMMA | {"model_type": "gemma2", "sliding_window": None}, "sliding_window"),
        (
            GEMMA | {"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": LINEAR}},
            "rope_type linear",
        ),
    ],
)
def test_a_setting_with_no_key_is_refused_by_name(options, cause):
    with pytest.raises(ValueError, match=f"no place for this model's .*{cause}"):
        described(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (VARIANTS["qwen3"] | {"attention_bias": True}, "attention_bias"),
        ({"model_type": "smollm3", "tie_word_embeddings": True, "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen2", "rope_scaling": LLAMA3}, "rope_type llama3"),
        ({"model_type": "qwen2", "head_dim": 16}, "head_dim of 16"),
    ],
)
def test_what_llama_cpp_does_not_load_is_refused_by_name(options, cause, tmp_path):
    with pytest.raises(ValueError, match=f"llama.cpp's .* no place for .*{cause}"):
        written(save_model(tmp_path / "a", **options), tmp_path / "b.gguf")
    assert not (tmp_path / "b.gguf").exists()


def test_a_tied_table_that_is_stored_as_the_head_becomes_the_embedding(tmp_path):
    source = save_model(tmp_path / "a", tie_word_embeddings=True)
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, source / "model.safetensors")
    written(source, tmp_path / "b.gguf")
    found = nf.checkpoints.load(tmp_path / "b.gguf")
    assert "output.weight" not in found
    np.testing.assert_array_equal(found["token_embd.weight"], table.astype(np.float16))


def test_a_head_of_its_own_is_refused_for_gemma2(tmp_path):
    source = save_family(tmp_path, "gemma2")
    config = json.loads((source / "config.json").read_bytes())
    config |= {"query_pre_attn_scalar": 16, "tie_word_embeddings": False}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="tie_word_embeddings=False"):
        writing.checked(StoredModel(source))


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_a_gguf_file_is_quantized_as_its_folder_is(name, tmp_path):
    source = save_family(tmp_path / "a", name)
    halves = {k: w.astype(np.float16) for k, w in load_file(source / "model.safetensors").items()}
    save_file(halves, source / "model.safetensors")
    f16, direct, second = (tmp_path / f"{each}.gguf" for each in ("f16", "direct", "second"))
    written(source, f16), written(source, direct, "q8_0"), written(f16, second, "q8_0")
    expected, found = gguf_file.header(direct), gguf_file.header(second)
    assert (found.fields, found.types) == (expected.fields, expected.types)
    assert {*found.entries} == {*expected.entries}
    ours, theirs = nf.checkpoints.load(second), nf.checkpoints.load(direct)
    assert max(relative_error(ours[key], theirs[key]) for key in theirs) == 0
    with pytest.raises(ValueError, match="only --method rtn takes a GGUF file"):
        nf.quantize_checkpoint(f16, tmp_path / "calibrated.gguf", "q4_0")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention__scale": 0.5}, "llama.attention.scale is not supported"),
        ({"attention__causal": False}, "is_causal"),
        ({"attention__value_length": 4}, "value_length"),
        ({"rope__scaling__attn_factor": 2.0}, "attn_factor"),
        ({"split__count": "2"}, "split.count is '2'"),
    ],
)
def test_a_key_that_is_not_applied_is_refused(keys, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        _ = StoredModel(with_keys(tmp_path / "a.gguf", **keys)).config


def test_keys_that_other_writers_use_are_applied(tmp_path):
    def read(name, architecture="llama", **keys):
        return StoredModel(with_keys(tmp_path / name, architecture, **keys)).config

    for rope in read("a", rope__scale_linear=2.0).rope, read("b", rope__scaling__factor=2.0).rope:
        assert (rope.kind, rope.factor) == ("linear", 2)
    assert read("c", "phi3", attention__sliding_window=5).windows == (5, 5)
    assert read("d", "gemma2").windows == (4096, None)
    pattern = {"attention__sliding_window": 5, "attention__sliding_window_pattern": 2}
    assert read("f", "smollm3", attention__rope_pattern=[False, True]).uses_rope == (False, True)
    assert read("e", "gemma3", **pattern).windows == (5, None)


@pytest.mark.parametrize(("name", "offset"), [("first", 4), ("first", 96), ("second", 32)])
def test_a_tensor_that_is_out_of_place_is_refused(name, offset, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    for each in "first", "second", "third":
        writer.add_tensor(each, np.ones(16, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    data = bytearray(path.read_bytes())
    # A vector's name is followed by its rank, its length and its type, and then by its offset.
    struct.pack_into("<Q", data, data.index(name.encode()) + len(name) + 16, offset)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="has the offset"):
        nf.checkpoints.load(path)
