"""The tokenizer that llama.cpp makes of GGUF's keys, as a `tokenizer.json`."""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from numfmt.llm.gguf import pre_tokenizers

Json = dict[str, Any]
KEY, WHOLE = "tokenizer.ggml.", "tokenizer.huggingface.json"
SPACE = "\u2581"  # SentencePiece's sign for a space
STOP_KEYS = tuple(f"{KEY}{end}_token_id" for end in ("eos", "eot", "eom"))
# llama.cpp ends a reply at each of these, whatever the keys say.
STOP_TEXTS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<EOT>"),
)
# If `general.name` names Phi-3, every added token but these takes the whitespace that follows it.
PHI3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"


def built(settings: Json) -> Any:
    """The `tokenizers` object for a parsed `tokenizer.json`, with no padding or truncation."""
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
    # Version 1 encodes only once compiled; transformers still holds its users to 0.x.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read(fields: Mapping[str, Any]) -> Json:
    """The parsed `tokenizer.json` that a file's keys describe."""
    if WHOLE in fields:
        return json.loads(fields[WHOLE])
    own = {key.removeprefix(KEY): value for key, value in fields.items()}
    if own.get("model") not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is {own.get('model')!r}, and gpt2 and llama are read")
    for key in "remove_extra_whitespaces", "precompiled_charsmap", "normalizer.lowercase":
        if own.get(key):
            raise ValueError(f"its tokenizer's setting {key} is not supported")
    vocabulary = {token: index for index, token in enumerate(own["tokens"])}
    settings = _byte_level(own) if own["model"] == "gpt2" else _sentencepiece(own, vocabulary)
    settings["model"] |= {"type": "BPE", "vocab": vocabulary}
    usually_starts = own["model"] == "llama" or settings["model"]["ignore_merges"]
    first = [own["bos_token_id"]] if own.get("add_bos_token", usually_starts) else []
    last = [own["eos_token_id"]] if own.get("add_eos_token") else []
    if first or last:
        settings["post_processor"] = _around_text(first, last, own["tokens"])
    return {"version": "1.0", "added_tokens": _added_tokens(own)} | settings


def stop_tokens(fields: Mapping[str, Any]) -> list[int]:
    """The tokens that end a reply: those that the keys state, and those known by their text."""
    stated = [fields[key] for key in STOP_KEYS if key in fields]
    texts = fields.get(KEY + "tokens", ())
    known = [index for index, text in enumerate(texts) if text in STOP_TEXTS]
    return [*dict.fromkeys([*stated, *known])]


def _added_tokens(own: Mapping[str, Any]) -> list[Json]:
    from gguf import TokenType

    name, tokens = own.get("general.name", "").lower(), own["tokens"]
    is_phi3 = "phi-3" in name or "phi3" in name
    return [
        {
            "id": index,
            "content": tokens[index],
            "special": kind != TokenType.USER_DEFINED,
            "rstrip": is_phi3 and tokens[index] not in PHI3_UNSTRIPPED,
            **dict.fromkeys(["single_word", "lstrip", "normalized"], False),
        }
        for index, kind in enumerate(own.get("token_type") or ())
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]


def _byte_level(own: Mapping[str, Any]) -> Json:
    # Old files do not say how text is cut, and only these families all cut it in one way.
    usual = "gpt-2" if own.get("general.architecture") in ("gpt2", "gptneox") else "default"
    if (name := own.get("pre", usual)) not in pre_tokenizers.BY_NAME:
        known = ", ".join(pre_tokenizers.BY_NAME)
        raise ValueError(f"its tokenizer splits text as {name!r}; these are read: {known}")
    pre_tokenizer = pre_tokenizers.BY_NAME[name]
    steps = pre_tokenizer.settings()
    return {
        "model": {
            "merges": [pair.split(" ") for pair in own["merges"]],
            "ignore_merges": pre_tokenizer.ignore_merges,
        },
        "pre_tokenizer": steps,
        "decoder": steps["pretokenizers"][-1],
    }


def _sentencepiece(own: Mapping[str, Any], vocabulary: Json) -> Json:
    from gguf import TokenType

    by_score = sorted(vocabulary, key=lambda token: -own["scores"][vocabulary[token]])
    pairs = ([token[:i], token[i:]] for token in by_score for i in range(1, len(token)))
    kinds = own.get("token_type") or []
    unknown = own["tokens"][kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in kinds else None
    prefixed = own.get("add_space_prefix", True)
    to_text = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed,
    ]
    from_text = [
        *[{"type": "Prepend", "prepend": SPACE}] * prefixed,
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ]
    return {
        "model": {
            "merges": [pair for pair in pairs if {*pair} <= vocabulary.keys()],
            "byte_fallback": True,
            "unk_token": unknown,
        },
        "normalizer": {"type": "Sequence", "normalizers": from_text},
        "decoder": {"type": "Sequence", "decoders": to_text},
    }


def _around_text(first: list[int], last: list[int], tokens: list[str]) -> Json:
    def pieces(indexes: list[int]) -> list[Json]:
        return [{"SpecialToken": {"id": tokens[index], "type_id": 0}} for index in indexes]

    single = [*pieces(first), {"Sequence": {"id": "A", "type_id": 0}}, *pieces(last)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            tokens[index]: {"id": tokens[index], "ids": [index], "tokens": [tokens[index]]}
            for index in first + last
        },
    }
