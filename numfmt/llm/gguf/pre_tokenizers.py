"""How byte-level tokenizers cut text before they merge it, under llama.cpp's names."""

from typing import Any, NamedTuple

Json = dict[str, Any]
_ENDINGS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    """One way to cut text.

    Attributes:
      names: llama.cpp's names for it. The first is the one that is written.
      patterns: regular expressions whose matches become pieces, applied in turn.
      gpt2_pattern: whether GPT-2's pattern then cuts those pieces.
      ignore_merges: whether a piece that is in the vocabulary is taken whole. For just these,
        llama.cpp also adds the start token unless the file says otherwise.
    """

    names: str
    patterns: tuple[str, ...] = ()
    gpt2_pattern: bool = False
    ignore_merges: bool = False

    def settings(self) -> Json:
        """The `pre_tokenizer` of a `tokenizer.json`."""
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in self.patterns
        ]
        last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        last["use_regex"] = self.gpt2_pattern
        return {"type": "Sequence", "pretokenizers": [*splits, last]}


_KNOWN = [
    PreTokenizer("gpt-2 olmo mpt phi-2", gpt2_pattern=True),
    PreTokenizer("smollm starcoder refact command-r minerva-7b", (_DIGIT,), gpt2_pattern=True),
    PreTokenizer("qwen2 deepseek-r1-qwen stablelm2 megrez", (_words(_DIGIT),)),
    PreTokenizer("smaug-bpe dbrx", (_words(_THREE_DIGITS),)),
    PreTokenizer("llama-bpe llama3 llama-v3 falcon3", (_words(_THREE_DIGITS),), ignore_merges=True),
    PreTokenizer("gpt-4o", (_cased_words(f"{_ENDINGS}?", _THREE_DIGITS),)),
    PreTokenizer("tekken", (_cased_words("", _DIGIT),), ignore_merges=True),
    PreTokenizer("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
]
BY_NAME = {name: each for each in _KNOWN for name in each.names.split()}


def name_of(steps: list[Json], ignore_merges: bool) -> str | None:
    """llama.cpp's name for these steps of a `pre_tokenizer`, if it has one."""
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1].get("add_prefix_space"):
        return None
    cuts = tuple(map(_pattern_of, steps[:-1])), steps[-1].get("use_regex", True)
    alike = [each for each in _KNOWN if (each.patterns, each.gpt2_pattern) == cuts]
    alike.sort(key=lambda each: each.ignore_merges != ignore_merges)
    return alike[0].names.split()[0] if alike else None


def _pattern_of(step: Json) -> str | None:
    if step["type"] == "Digits" and step.get("individual_digits"):
        return _DIGIT
    if step["type"] != "Split":
        return None
    pattern = step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    # A pattern that ends so matches all text, so removing what it does not match removes nothing.
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and pattern.endswith(_SPACES)
    return pattern if keeps_matches or step["behavior"] == "Isolated" else None
