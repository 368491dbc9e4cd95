"""Tokenizers as GGUF's keys. `make interop` runs the same ones in llama.cpp."""

import json

import pytest
from gguf import TokenType

import numfmt as nf
from numfmt.llm.gguf import tokenizers
from numfmt.llm.stored import StoredModel
from numfmt.llm.to_gguf import vocabulary
from tests.llm.gguf import tiny_tokenizers as tiny
from tests.llm.tiny import BASE

KEY = "tokenizer.ggml."


def described(folder, settings, **options):
    (folder / "config.json").write_text(json.dumps(BASE | {"vocab_size": tiny.SIZE} | options))
    return vocabulary.described(StoredModel(tiny.saved(folder, settings)))


@pytest.mark.parametrize("name", tiny.WRITTEN)
def test_the_keys_give_the_source_tokenizers_ids(name, tmp_path):
    settings, pre = tiny.WRITTEN[name]
    fields, notes = described(tmp_path, settings)
    assert (fields[KEY + "pre"], notes) == (pre, [])
    source, written = nf.llm.load_tokenizer(tmp_path), tokenizers.built(tokenizers.read(fields))
    for text in tiny.TEXTS:
        assert written.encode(text).ids == source.encode(text).ids


@pytest.mark.parametrize("cause", tiny.NOT_WRITTEN)
def test_another_tokenizer_leaves_llama_cpp_with_no_vocabulary(cause, tmp_path):
    fields, (note,) = described(tmp_path, tiny.NOT_WRITTEN[cause])
    assert fields[KEY + "model"] == "no_vocab" and cause in note
    assert tokenizers.read(fields) == tiny.NOT_WRITTEN[cause]


def test_merges_that_llama_cpp_would_apply_otherwise_are_not_written(tmp_path):
    settings = tiny.byte_level(ignore_merges=True)
    settings["model"]["vocab"]["The"] = 300  # no merge leads to it
    assert "way of merging" in described(tmp_path, settings)[1][0]


def test_an_end_token_after_the_text_is_not_the_start_token(tmp_path):
    fields, _ = described(tmp_path, tiny.around(tiny.byte_level(), "A </s>"))
    assert (fields[KEY + "add_bos_token"], fields[KEY + "bos_token_id"]) == (False, 1)
    assert (fields[KEY + "add_eos_token"], fields[KEY + "eos_token_id"]) == (True, 2)


def test_gemmas_runs_of_spaces_are_spaces(tmp_path):
    fields, _ = described(tmp_path, tiny.gemma())
    pairs = zip(fields[KEY + "tokens"], fields[KEY + "token_type"], strict=True)
    assert [text for text, kind in pairs if kind == TokenType.USER_DEFINED] == ["  ", "    "]


def test_only_phi3s_tokenizer_is_named_so(tmp_path):
    assert described(tmp_path, tiny.phi3())[0]["general.name"] == "Phi-3"
    assert "general.name" not in described(tmp_path, tiny.byte_level(), model_type="phi3")[0]


def test_every_stop_token_is_kept_or_the_model_is_refused(tmp_path):
    fields, _ = described(tmp_path, tiny.byte_level(), eos_token_id=[2, 5, 3, 4])
    assert [fields[key] for key in tokenizers.STOP_KEYS] == [2, 3, 4]  # 5 is known by its text
    assert tokenizers.stop_tokens(fields) == [2, 3, 4, 5]
    for stops in [2, 1, 3, 4], None:
        with pytest.raises(ValueError, match="eos_token_id"):
            described(tmp_path, tiny.byte_level(), eos_token_id=stops)


def test_the_start_token_is_the_one_that_a_chat_template_writes(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<a>"}')
    assert described(tmp_path, tiny.byte_level())[0][KEY + "bos_token_id"] == 3


def test_reading_knows_other_names_and_guesses_none(tmp_path):
    fields, _ = described(tmp_path, tiny.WRITTEN["StarCoder"][0])
    assert tokenizers.read(fields | {KEY + "pre": "starcoder"}) == tokenizers.read(fields)
    del fields[KEY + "pre"]
    with pytest.raises(ValueError, match="splits text as 'default'"):
        tokenizers.read(fields)
