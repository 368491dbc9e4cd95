"""Tiny tokenizers of each kind that GGUF holds, saved as a model's folder has them."""

import json

SPACE = "\u2581"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_SIGNS = [chr(code) for code in [*_PRINTABLE, *range(256, 324)]]  # GPT-2's, for all 256
_MERGES = ["t h", "th e", "_ the", "_ _", "__ __", "1 2", "12 3", "l C", "' t", "e r", "_ i", ". _"]
SIZE = 384
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def added(index, content, **flags):
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": content, "special": True} | off | flags


def byte_level(*steps, special=("<s>", "</s>", "<a>", "<b>", "<|im_end|>"), **options):
    """With no `steps`, it cuts text as GPT-2 does. `options` are those of its model."""
    merges = [pair.replace("_", "\u0120").split() for pair in _MERGES]
    tokens = ["<pad>", *special, *_BYTE_SIGNS, *map("".join, merges)]
    last = BYTE_LEVEL | {"use_regex": all(step["type"] == "Digits" for step in steps)}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [added(vocabulary[token], token) for token in ("<pad>", *special)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, last]},
        "decoder": last,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges} | options,
    }


def split(pattern, behavior="Isolated"):
    inverted = behavior == "Removed"
    return {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": behavior,
        "invert": inverted,
    }


def sentencepiece(prefixed=True, more=()):
    """`more` holds the text and the flags of each token that is added after the usual three."""
    merges = [["_", "_"], ["__", "__"], ["t", "h"], ["th", "e"], ["_", "the"], ["e", "r"]]
    merges = [[part.replace("_", SPACE) for part in pair] for pair in merges]
    letters = [SPACE, *"abcdefghijklmnopqrstuvwxyz"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    tokens = [*dict.fromkeys([*tokens, *map("".join, merges), *(text for text, _ in more)])]
    flags = {"<unk>": {}, "<s>": {}, "</s>": {}} | dict(more)
    to_sign = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    steps = [{"type": "Prepend", "prepend": SPACE}, to_sign] if prefixed else [to_sign]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"vocab": vocabulary, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"}
    return {
        "version": "1.0",
        "added_tokens": [added(vocabulary[text], text, **each) for text, each in flags.items()],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {"type": "BPE"} | model,
    }


def gemma():
    """Its runs of spaces are user-defined tokens."""
    more = [(SPACE * 2, {"special": False}), (SPACE * 4, {"special": False}), ("<end_of_turn>", {})]
    return around(sentencepiece(False, more), "<s> A")


def phi3():
    """Its chat tokens take the whitespace after them."""
    stripping = [(t, {"rstrip": True}) for t in ("</s>", "<|user|>", "<|end|>", "<|assistant|>")]
    return sentencepiece(True, [*stripping, ("<|endoftext|>", {})])


def around(settings, template):
    """Add a post-processor. In `template`, such as `"<s> A </s>"`, `A` is the text."""
    vocabulary, names = settings["model"]["vocab"], template.split()
    single = [{"Sequence" if n == "A" else "SpecialToken": {"id": n, "type_id": 0}} for n in names]
    special = {n: {"id": n, "ids": [vocabulary[n]], "tokens": [n]} for n in names if n != "A"}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    processor = {"single": single, "pair": pair, "special_tokens": special}
    return settings | {"post_processor": {"type": "TemplateProcessing"} | processor}


def saved(folder, settings):
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
) + _SPACES
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
) + _SPACES
_DEEPSEEK = "[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DIGITS = {"type": "Digits", "individual_digits": True}
# Those that llama.cpp has, each with the value of `tokenizer.ggml.pre` that it takes there.
WRITTEN = {
    "GPT-2": (byte_level(), "gpt-2"),
    "StarCoder": (byte_level(_DIGITS), "smollm"),
    "Llama 3": (around(byte_level(split(_LLAMA3), ignore_merges=True), "<s> A"), "llama-bpe"),
    "Phi-4": (byte_level(split(_LLAMA3, "Removed")), "smaug-bpe"),
    "Qwen2": (byte_level(split(_LLAMA3.replace("{1,3}", ""))), "qwen2"),
    "Tekken": (byte_level(split(_TEKKEN), ignore_merges=True), "tekken"),
    "DeepSeek Coder": (byte_level(*map(split, _DEEPSEEK), _DIGITS), "deepseek-coder"),
    "an end token after the text": (around(byte_level(), "A </s>"), "gpt-2"),
    "Llama 2, with both tokens": (around(sentencepiece(), "<s> A </s>"), "default"),
    "Gemma": (gemma(), "default"),
    "Phi-3": (phi3(), "default"),
}
# Those that it lacks, each with the cause that the report gives.
NOT_WRITTEN = {
    "Lowercase normalizer": byte_level() | {"normalizer": {"type": "Lowercase"}},
    "way of cutting text": byte_level(_DIGITS | {"individual_digits": False}),
    "run of tokens": around(byte_level(), "<s> <a> A"),
    "NFKC step": sentencepiece() | {"normalizer": {"type": "NFKC"}},
}
TEXTS = [
    "the other camelCase doesn't. 12345 it\n    there  the\tend.\r\n",
    "<|user|>\nhi<|end|>\n<|assistant|>\n",
    "<s>the</s> the<|im_end|>\n héé 你好 🙂",
]
