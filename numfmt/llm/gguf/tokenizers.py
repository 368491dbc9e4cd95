"""A `tokenizer.json` as GGUF's keys, and back."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numfmt.checkpoints.containers import gguf_file

Json = dict[str, Any]
_KEY, _WHOLE = "tokenizer.ggml.", "tokenizer.huggingface.json"
_NORMAL, _UNKNOWN, _CONTROL, _USER, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\u2581"
_ENDINGS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_CASED = "|".join(f"{_LEAD}{_UPPER}{a}{_LOWER}{b}{_ENDINGS}?" for a, b in ("*+", "+*"))
# How text is cut before merging, by llama.cpp's name: a pattern, digits one by one, or as in GPT-2.
_SPLITS = {
    "gpt-2": None,
    "olmo": None,
    "smollm": "digits",
    "qwen2": _WORDS % "",
    "llama-bpe": _WORDS % "{1,3}",
    "smaug-bpe": _WORDS % "{1,3}",
    "dbrx": _WORDS % "{1,3}",
    "gpt-4o": _CASED + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
}


def described(settings: Json, size: int, first_tokens: list[int]) -> tuple[Json, str | None]:
    """The keys, and a note. `first_tokens` are those that it puts before any text."""
    model, added = settings["model"], {t["id"]: t for t in settings.get("added_tokens") or ()}
    pre = _name_of_split(settings)
    if model["type"] != "BPE" or not (pre or model.get("byte_fallback")):
        note = "llama.cpp has no such tokenizer, so it runs this file only on token ids."
        return {_KEY + "model": "no_vocab", _WHOLE: json.dumps(settings)}, note
    texts = {index: text for text, index in model["vocab"].items()}
    texts |= {index: token["content"] for index, token in added.items()}

    def kind(index: int) -> int:
        if index not in texts:
            return _UNUSED
        if not pre and texts[index] == model.get("unk_token"):
            return _UNKNOWN
        if index in added:
            return _CONTROL if added[index].get("special") else _USER
        return _BYTE if not pre and re.fullmatch("<0x[0-9A-F]{2}>", texts[index]) else _NORMAL

    tokens = [texts.get(index, f"[PAD{index}]") for index in range(size)]
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    fields: Json = {
        "tokens": tokens,
        "token_type": [*map(kind, range(size))],
        "add_bos_token": bool(first_tokens),
    }
    if pre:
        fields |= {"model": "gpt2", "pre": pre, "merges": [*map(" ".join, merges)]}
    else:  # SentencePiece merges the pair of the highest score first
        ranks = {a + b: rank for rank, (a, b) in reversed([*enumerate(merges)])}
        steps = _steps(settings.get("normalizer")) + _steps(settings.get("pre_tokenizer"))
        prefixed = any(
            s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps
        )
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        fields |= {
            "model": "llama",
            "pre": "default",
            "scores": scores,
            "add_space_prefix": prefixed,
        }
    return {_KEY + key: value for key, value in fields.items()}, None


def read(path: Path) -> Json:
    fields = gguf_file.header(path).fields
    if _WHOLE in fields:
        return json.loads(fields[_WHOLE])
    own = {key.removeprefix(_KEY): value for key, value in fields.items()}
    if own.get("model") not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is {own.get('model')!r}, and gpt2 and llama are read")
    tokens = own["tokens"]
    kinds = own.get("token_type") or [_NORMAL] * len(tokens)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": index, "content": tokens[index], "special": kind != _USER, **flags}
        for index, kind in enumerate(kinds)
        if kind in (_UNKNOWN, _CONTROL, _USER)
    ]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    settings = (_byte_level if own["model"] == "gpt2" else _sentencepiece)(own, vocabulary)
    settings["model"] |= {"type": "BPE", "vocab": vocabulary}
    if own.get("add_bos_token", own["model"] == "llama" or own.get("pre") == "llama-bpe"):
        settings["post_processor"] = _starting_with(
            tokens[own["bos_token_id"]], own["bos_token_id"]
        )
    return {"version": "1.0", "added_tokens": added} | settings


def _steps(part: Json | None) -> list[Json]:
    if part is None:
        return []
    return part.get("normalizers") or part.get("pretokenizers") or [part]


def _name_of_split(settings: Json) -> str | None:
    steps = {step["type"]: step for step in _steps(settings.get("pre_tokenizer"))}
    if "ByteLevel" not in steps or steps["ByteLevel"].get("add_prefix_space"):
        return None
    split = (
        steps["Split"]["pattern"].get("Regex")
        if "Split" in steps
        else "digits"
        if "Digits" in steps
        else None
    )
    names = [name for name, each in _SPLITS.items() if each == split]
    if "llama-bpe" in names and not settings["model"].get("ignore_merges"):
        return "smaug-bpe"
    return names[0] if names and len(steps) <= 2 else None


def _byte_level(own: Mapping[str, Any], _: Json) -> Json:
    if (pre := own.get("pre", "gpt-2")) not in _SPLITS:
        raise ValueError(
            f"its tokenizer splits text as {pre!r}; these are read: {', '.join(_SPLITS)}"
        )
    split, steps = _SPLITS[pre], []
    if split == "digits":
        steps = [{"type": "Digits", "individual_digits": True}]
    elif split:
        steps = [
            {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
        ]
    last = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": split in (None, "digits"),
    }
    return {
        "model": {
            "merges": [pair.split(" ") for pair in own["merges"]],
            "ignore_merges": pre == "llama-bpe",
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, last]},
        "decoder": last,
    }


def _sentencepiece(own: Mapping[str, Any], vocabulary: Json) -> Json:
    by_score = sorted(vocabulary, key=lambda token: -own["scores"][vocabulary[token]])
    pairs = ([token[:i], token[i:]] for token in by_score for i in range(1, len(token)))
    prefixed = own.get("add_space_prefix", True)
    to_text = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed,
    ]
    from_text = [
        *[{"type": "Prepend", "prepend": _SPACE}] * prefixed,
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ]
    return {
        "model": {
            "merges": [pair for pair in pairs if {*pair} <= vocabulary.keys()],
            "byte_fallback": True,
        },
        "normalizer": {"type": "Sequence", "normalizers": from_text},
        "decoder": {"type": "Sequence", "decoders": to_text},
    }


def _starting_with(token: str, index: int) -> Json:
    single = [
        {"SpecialToken": {"id": token, "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
