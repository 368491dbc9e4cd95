"""A model's tokenizer as GGUF's keys, such that llama.cpp gives the same ids or takes no text."""

import json
import re
from typing import Any

from numfmt.llm.gguf import pre_tokenizers, tokenizers
from numfmt.llm.gguf.tokenizers import KEY, SPACE, Json
from numfmt.llm.stored import StoredModel

# Merges can differ in ways that no setting shows, so both tokenizers must also agree on this text.
_SAMPLE = """The quick brown fox doesn't jump, and I'LL say why: 1234567 is 3.14% of nothing!
def total(items):
    return sum(item.price for item in items)  # camelCase, snake_case

Größere Bäume, déjà vu, привет мир, 你好世界, こんにちは, Việt Nam 🙂"""
_SPACE_AS_SIGN = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


class _NotInLlamaCpp(Exception):
    """llama.cpp has no tokenizer that does what the message names."""


def described(model: StoredModel) -> tuple[Json, list[str]]:
    """The keys for a model's tokenizer and chat template, and notes for the report."""
    config = model.config
    tokenizer = model.tokenizer
    settings = model.tokenizer_settings
    template, named = model.chat_template
    stops = [token for token in model.stop_tokens if token < config.vocab_size]
    ids = {text: index for index, text in _texts(settings).items()}
    # A template writes these by name, and llama.cpp takes them from the keys.
    roles = {"bos": "bos_token", "unknown": "unk_token", "padding": "pad_token"}
    fields: Json = {f"{KEY}bos_token_id": config.start_token}
    for role, name in roles.items():
        if name in named and ids.get(named[name], config.vocab_size) < config.vocab_size:
            fields[f"{KEY}{role}_token_id"] = ids[named[name]]
    if template:
        fields["tokenizer.chat_template"] = template
    try:
        keys = _vocabulary_keys(settings, config.vocab_size) | _phi3_name(settings)
        keys |= _end_keys(settings, stops, keys[KEY + "tokens"], template or "")
        theirs = tokenizers.read(fields | keys)
        if tokenizers.built(theirs).encode(_SAMPLE).ids != tokenizer.encode(_SAMPLE).ids:
            raise _NotInLlamaCpp("way of merging")
    except _NotInLlamaCpp as cause:
        fields |= {KEY + "model": "no_vocab", tokenizers.WHOLE: json.dumps(settings)}
        fields |= dict(zip(tokenizers.STOP_KEYS, stops, strict=False))
        return fields, [
            f"llama.cpp lacks this tokenizer's {cause}, so it runs this file only on token ids."
        ]
    return fields | keys, _differences(settings, theirs)


def _texts(settings: Json) -> dict[int, str]:
    """Each token's text, by its id. Only BPE models are written, so no other's are listed."""
    model = settings["model"]
    vocabulary = model["vocab"] if model.get("type", "BPE") == "BPE" else {}
    texts = {index: text for text, index in vocabulary.items()}
    return texts | {token["id"]: token["content"] for token in settings.get("added_tokens") or ()}


def _steps(part: Json | None) -> list[Json]:
    """The steps of a normalizer, a pre-tokenizer or a post-processor, with sequences flattened."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    inner = part.get("normalizers") or part.get("pretokenizers") or part.get("processors") or ()
    return [step for each in inner for step in _steps(each)]


def _vocabulary_keys(settings: Json, size: int) -> Json:
    from gguf import TokenType

    model, texts = settings["model"], _texts(settings)
    if model.get("type", "BPE") != "BPE":
        raise _NotInLlamaCpp(f"{model['type']} model")
    for option in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(option):
            raise _NotInLlamaCpp(option)
    is_byte_level = any(s["type"] == "ByteLevel" for s in _steps(settings.get("pre_tokenizer")))
    added = {token["id"]: token for token in settings.get("added_tokens") or ()}

    def kind(index: int) -> TokenType:
        if index not in texts:
            return TokenType.UNUSED
        if not is_byte_level and texts[index] == model.get("unk_token"):
            return TokenType.UNKNOWN
        if index in added:
            return TokenType.CONTROL if added[index].get("special") else TokenType.USER_DEFINED
        is_byte = not is_byte_level and re.fullmatch("<0x[0-9A-F]{2}>", texts[index])
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    keys: Json = {
        "tokens": [texts.get(index, f"[PAD{index}]") for index in range(size)],
        "token_type": [int(kind(index)) for index in range(size)],
    }
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if max(model["vocab"].values(), default=0) >= size:
        raise _NotInLlamaCpp(f"tokens past the model's vocab_size of {size}")
    if is_byte_level:
        keys |= _byte_level(settings, merges)
    else:
        keys |= _sentencepiece(settings, merges, keys["tokens"], keys["token_type"])
    return {KEY + key: value for key, value in keys.items()}


def _byte_level(settings: Json, merges: list[list[str]]) -> Json:
    for step in _steps(settings.get("normalizer")):
        if step["type"] != "NFC":
            raise _NotInLlamaCpp(f"{step['type']} normalizer")
    ignore_merges = bool(settings["model"].get("ignore_merges"))
    name = pre_tokenizers.name_of(_steps(settings["pre_tokenizer"]), ignore_merges)
    if name is None or not merges:
        raise _NotInLlamaCpp("way of cutting text")
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in merges]}


def _sentencepiece(
    settings: Json, merges: list[list[str]], tokens: list[str], kinds: list[int]
) -> Json:
    from gguf import TokenType

    if not settings["model"].get("byte_fallback"):
        raise _NotInLlamaCpp("BPE with no fallback to bytes")
    prefixed = False
    for step in _steps(settings.get("normalizer")) + _steps(settings.get("pre_tokenizer")):
        # Gemma's cuts at spaces, of which its normalizer has left none.
        cuts_at_spaces = step["type"] == "Split" and step["pattern"] == {"String": " "}
        if step["type"] == "Metaspace" and step["replacement"] == SPACE:
            scheme = step.get("prepend_scheme", "always")
            prefixed |= step.get("add_prefix_space", True) and scheme != "never"
        elif step == {"type": "Prepend", "prepend": SPACE}:
            prefixed = True
        elif step != _SPACE_AS_SIGN and not cuts_at_spaces:
            raise _NotInLlamaCpp(f"{step['type']} step")
    # SentencePiece merges the pair of the highest score first.
    ranks = {a + b: rank for rank, (a, b) in reversed([*enumerate(merges)])}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    # llama.cpp matches and prints a user-defined token as it is written, so it needs real spaces.
    taken, written = set(tokens), []
    for token, kind in zip(tokens, kinds, strict=True):
        spaced = token.replace(SPACE, " ")
        written.append(spaced if kind == TokenType.USER_DEFINED and spaced not in taken else token)
    keys = {"model": "llama", "pre": "default", "add_space_prefix": prefixed}
    return keys | {"tokens": written, "scores": scores}


def _phi3_name(settings: Json) -> Json:
    """No key says that a token takes the whitespace after it, but llama.cpp knows that of Phi-3."""
    strips = {token["content"]: token.get("rstrip") for token in settings.get("added_tokens") or ()}
    looked_up = {*tokenizers.PHI3_UNSTRIPPED, "</s>"}  # it fails on a file that lacks one
    is_phi3 = any(strips.values()) and looked_up <= strips.keys()
    return {"general.name": "Phi-3"} if is_phi3 else {}


def _end_keys(settings: Json, stops: list[int], tokens: list[str], template: str) -> Json:
    """The keys for what goes around a text, and for the tokens that end a reply."""
    first, last = _around_text(settings)
    if len(first) > 1 or len(last) > 1:
        raise _NotInLlamaCpp("run of tokens around the text")
    if last and stops[:1] not in ([], last) and "eos_token" in template:
        raise _NotInLlamaCpp("use of one end token after a text and another in a chat")
    if not (ends := [*dict.fromkeys([*last, *stops])]):
        raise ValueError("the model has no eos_token_id, and llama.cpp would stop at its own guess")
    # There are three keys, so they go first to the tokens that llama.cpp does not know by text.
    others = sorted(ends[1:], key=lambda index: tokens[index] in tokenizers.STOP_TEXTS)
    if any(tokens[index] not in tokenizers.STOP_TEXTS for index in others[2:]):
        raise ValueError(f"GGUF has no place for all {len(ends)} tokens of eos_token_id")
    keys = {KEY + "add_bos_token": bool(first), KEY + "add_eos_token": bool(last)}
    stated = dict(zip(tokenizers.STOP_KEYS, [ends[0], *others], strict=False))
    return keys | stated | ({KEY + "bos_token_id": first[0]} if first else {})


def _around_text(settings: Json) -> tuple[list[int], list[int]]:
    """The tokens that the post-processor puts before a text, and those that it puts after."""
    first: list[int] = []
    last: list[int] = []
    for step in _steps(settings.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            text_at = next(i for i, piece in enumerate(step["single"]) if "Sequence" in piece)
            first = _ids_of(step, step["single"][:text_at]) + first
            last += _ids_of(step, step["single"][text_at + 1 :])
        elif step["type"] != "ByteLevel":  # BERT's or RoBERTa's
            first, last = [step["cls"][1], *first], [*last, step["sep"][1]]
    return first, last


def _ids_of(template: Json, pieces: list[Json]) -> list[Any]:
    names = [piece["SpecialToken"]["id"] for piece in pieces]
    return [index for name in names for index in template["special_tokens"][name]["ids"]]


def _differences(ours: Json, theirs: Json) -> list[str]:
    """Notes on the texts that llama.cpp cuts in another way, whichever tool writes the file."""

    def stripping(settings: Json) -> set[tuple[int, str]]:
        tokens = settings.get("added_tokens") or ()
        return {(t["id"], side) for t in tokens for side in ("lstrip", "rstrip") if t.get(side)}

    texts = []
    if any(step["type"] == "NFC" for step in _steps(ours.get("normalizer"))):
        texts.append("text that is not in Unicode's composed form (NFC)")
    if stripping(ours) != stripping(theirs):
        texts.append("whitespace beside a special token")
    for step in _steps(ours.get("pre_tokenizer")):
        if step["type"] == "Metaspace" and step.get("prepend_scheme") != "never":
            texts.append("text that starts with a space or follows a special token")
    return [f"llama.cpp gives other ids than the model's tokenizer for {each}." for each in texts]
