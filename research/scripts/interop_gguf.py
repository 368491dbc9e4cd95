"""llama.cpp reads the GGUF files that `nfmt quantize` writes: a part of `make interop`.

In each cell llama.cpp gives the same logits or ids as the source, or else something raises. A cell
states which of the two it expects. The whole run also compares our keys with the converter's.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.checkpoints.containers import gguf_file
from numfmt.cli import main
from numfmt.llm.gguf import tokenizers
from numfmt.llm.stored import StoredModel
from research.scripts import llama_cpp_peer as llama_cpp
from tests.llm import tiny
from tests.llm.gguf import tiny_tokenizers

Checks = Iterator[tuple[str, bool]]
KEY, TOKENS = tokenizers.KEY, tiny.TOKENS[0]

_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"head_dim": 8, "sliding_window": None},
    "smollm3": {"num_hidden_layers": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"norm_topk_prob": True},
    "mixtral": {"head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6, "final_logit_softcapping": None},
    "phi3": {"original_max_position_embeddings": 64},
    "gpt2": {
        "intermediate_size": 128,
        "n_inner": 128,
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 2,
        "n_ctx": 64,
    },
    "gpt_neox": {"rotary_pct": 0.5},
}
_ROPE = " ".join(name for name in FAMILIES if name != "gpt2")
_NOT_PHI3 = _ROPE.replace("phi3", "")
_MIXED = {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1, 2, 2, 3], "long_factor": [2, 3, 5, 9]}
_OUTER = "original_max_position_embeddings"
_LLAMA3 = tiny.VARIANTS["llama3"] | {_OUTER: 16}  # the converter reads only the outer length
# Each option's settings, the families for which llama.cpp gives the logits, and those we refuse.
OPTIONS: dict[str, tuple[dict[str, Any], str, str]] = {
    "plain": ({}, " ".join(FAMILIES), ""),
    "tied": ({"tie_word_embeddings": True}, "llama qwen2 qwen3 qwen3_moe mixtral phi3", "gpt_neox"),
    "untied": ({"tie_word_embeddings": False}, "smollm3 gemma3_text gpt2", "gemma2"),
    "attention_bias": ({"attention_bias": True}, "llama", "smollm3 qwen3 qwen3_moe gemma2"),
    "no attention_bias": ({"attention_bias": False}, "", "gpt_neox"),
    "mlp_bias": ({"mlp_bias": True}, "llama", "smollm3"),
    "head_dim": ({"head_dim": 16}, "llama mistral smollm3 mixtral qwen3_moe", "qwen2 phi3"),
    "rope_theta": ({"rope_theta": 50.0}, "llama qwen2 phi3 gemma2 gemma3_text", ""),
    "local theta": ({"rope_local_base_freq": 50.0}, "gemma3_text", ""),
    "linear": ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, _NOT_PHI3, ""),
    "dynamic": ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "", "llama qwen2"),
    "yarn": ({"rope_scaling": _YARN | {_OUTER: 16}}, _NOT_PHI3, ""),
    "yarn, outer length": ({"rope_scaling": _YARN, _OUTER: 16}, "llama qwen3", ""),
    "yarn's gain": ({"rope_scaling": _YARN | {"attention_factor": 2.0}}, "", "llama"),
    "llama3": (_LLAMA3, "llama mistral mixtral", "qwen2 smollm3 gemma2 gpt_neox"),
    "longrope, long": ({"rope_scaling": _LONGROPE, _OUTER: 16}, "phi3 llama", "qwen2"),
    "longrope, short": (
        {"rope_scaling": _LONGROPE, _OUTER: 256, "max_position_embeddings": 1024},
        "phi3 llama",
        "",
    ),
    "partial RoPE": ({"partial_rotary_factor": 0.5}, "phi3", ""),
    "window": ({"sliding_window": 12}, "mistral mixtral phi3 gemma2 gemma3_text", ""),
    "Qwen's window": (tiny.VARIANTS["qwen2"], "qwen2", ""),
    "layer_types": (_MIXED, "mistral", "gemma2"),
    "no_rope_layers": ({"no_rope_layer_interval": 2}, "", "smollm3"),
    "query scale": ({"query_pre_attn_scalar": 9}, "", "gemma2 gemma3_text"),
    "no cap": ({"attn_logit_softcapping": None}, "", "gemma2"),
    "final cap": ({"final_logit_softcapping": 2.0}, "gemma3_text", ""),
    "activation": ({"hidden_act": "relu"}, "", "llama phi3 gpt_neox"),
    "serial residual": ({"use_parallel_residual": False}, "gpt_neox", ""),
    "unscaled scores": ({"scale_attn_weights": False}, "", "gpt2"),
    "raw routing": ({"norm_topk_prob": False}, "", "qwen3_moe"),
    "a dense block": ({"mlp_only_layers": [0]}, "", "qwen3_moe"),
}
TYPES = """bf16 q8_0 q4_0 q4_1 q5_0 q5_1 iq4_nl iq4_xs q2_k q3_k q4_k q5_k q6_k mxfp4"""
_SHORT = "--windows 2 --length 16"
# The family and the flags of each. These models are 256 wide, as K-quants need.
COMMANDS = [
    *(("llama", f"--scheme {name} --method rtn") for name in TYPES.split()),
    *((name, "--scheme q4_k --method rtn") for name in FAMILIES if name != "llama"),
    *((name, f"--scheme q4_0 --method awq {_SHORT}") for name in ("llama", "gemma2", "gpt_neox")),
    *((name, f"--scheme q4_0 --method gptq {_SHORT}") for name in ("gpt2", "mixtral")),
    ("llama", "--scheme q4_k --method rtn --embeddings q4_0"),
    ("llama", f"--bits 5 --method gptq {_SHORT}"),
    ("mixtral", f"--bits 5 --method gptq {_SHORT}"),
]
REFUSED_FLAGS = "--scheme int4", "--scheme q4_0 --rotate", "--scheme q8_0 --activations int8"
_SHORTER, _FACTORS = ["context_length"], ["rope_factors_long.weight", "rope_factors_short.weight"]
# Where our file gives transformers' logits and the converter's cannot, and how the two differ.
NOT_AS_CONVERTED = {
    # It keeps the whole context, though llama.cpp applies no window.
    **dict.fromkeys(["mistral, window", "mixtral, window", "mistral, layer_types"], _SHORTER),
    "qwen2, Qwen's window": _SHORTER,
    "phi3, window": [*_SHORTER, "attention.sliding_window"],
    # It leaves out the base or the scaling of RoPE, or takes the wrong length for it.
    "gemma2, rope_theta": ["config"],
    **dict.fromkeys(["llama, longrope, long", "llama, longrope, short"], _FACTORS),
    **{
        f"{name}, {kind}": ["config"]
        for name in ("gemma2", "gpt_neox")
        for kind in ("linear", "yarn")
    },
    "llama, yarn, outer length": ["rope.scaling.original_context_length"],
    "qwen3, yarn, outer length": ["rope.scaling.original_context_length"],
}
_UNSET: Any = {"start_token": 0, "stop_tokens": ()}  # the converter gets no vocabulary here
QUICK = "llama, llama3", "gemma2, plain", "qwen3, attention_bias"
# llama.cpp rounds a product's inputs: to fp16 beside fp16 weights, and to 8 bits beside fewer.
FP16_TOLERANCE, QUANTIZED_TOLERANCE = 0.005, 0.08
# The vocabularies in llama.cpp's tests that numfmt reads.
REAL = "gpt-2", "llama-bpe", "qwen2", "starcoder", "deepseek-coder", "llama-spm", "phi-3"


def quantized(source: Path, flags: str, output: Path) -> str | None:
    """Run the command. Returns its error, or None if it wrote the file."""
    arguments = ["quantize", str(source), *flags.split(), "-o", str(output), "--no-score"]
    output.unlink(missing_ok=True)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        status = main(arguments)
    return errors.getvalue().strip().splitlines()[-1] if status else None


def saved_model(folder: Path, family: str, options: dict[str, Any]) -> Path:
    """A tiny model with transformers' tensors, and a config that holds only the given keys."""
    settings = tiny.BASE | {"intermediate_size": 64, "vocab_size": tiny_tokenizers.SIZE}
    settings |= {"rms_norm_eps": 1e-5, "model_type": family} | FAMILIES[family] | options
    if family.startswith("gpt"):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    with contextlib.redirect_stderr(io.StringIO()):
        config = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    classes = json.loads((folder / "config.json").read_bytes())["architectures"]
    settings["architectures"] = [classes[0].replace("Ministral", "Mistral")]
    (folder / "config.json").write_text(json.dumps(settings))
    shapes = {name: w.shape for name, w in load_file(folder / "model.safetensors").items()}
    # Wider matrices get smaller weights, or attention would magnify each rounding.
    gain = np.float32(24 / settings["hidden_size"]) ** 0.5
    weights = {name: w * gain ** (w.ndim > 1) for name, w in tiny.seeded(shapes).items()}
    for name in (name for name in weights if family.startswith("gemma") and "norm" in name):
        weights[name] -= 1  # Gemma scales by one plus these
    # An fp16 file then holds these very weights.
    weights = {name: w.astype(np.float16).astype(np.float32) for name, w in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = tiny_tokenizers.byte_level()
    vocabulary = tokenizer["model"]["vocab"]  # the converter cuts Gemma 3's embedding to its size
    vocabulary |= {f"unused{i}": i for i in range(len(vocabulary), tiny_tokenizers.SIZE)}
    return tiny_tokenizers.saved(folder, tokenizer)


def their_logits(folder: Path) -> np.ndarray:
    with contextlib.redirect_stderr(io.StringIO()):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
    return model(torch.tensor(TOKENS[None])).logits[0].numpy()


def error_of(found: Any, expected: np.ndarray) -> float:
    """The relative error of 9 positions in 10, since a rounding may flip one token's expert."""
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.quantile(errors, 0.9))


def option_cell(source: Path, output: Path, same: bool) -> tuple[str, bool]:
    """numfmt must run the folder as transformers does, and llama.cpp the file."""
    expected = their_logits(source)
    ours = error_of(nf.llm.load_model(source)(TOKENS[None])[0], expected)
    if refusal := quantized(source, "--scheme fp16 --method rtn", output):
        return f"raises: {refusal}", not same and ours < 1e-4 and "no place" in refusal
    fields = gguf_file.header(output).fields
    length = fields[f"{fields['general.architecture']}.context_length"]
    theirs = error_of(llama_cpp.logits(output, TOKENS[:length]), expected[:length])
    back = error_of(nf.llm.load_model(output)(TOKENS[None, :length])[0], expected[:length])
    line = f"logits differ by {ours:.0e}; from the file {back:.0e}, in llama.cpp {theirs:.0e}"
    return line, same and max(ours, back) < 1e-4 and theirs < FP16_TOLERANCE


def check_options(scratch: Path, quick: bool) -> Checks:
    written = {}
    for option, (settings, same, refused) in OPTIONS.items():
        for family in [*same.split(), *refused.split()]:
            name = f"{family}, {option}"
            if quick and name not in QUICK:
                continue
            source = saved_model(scratch / name, family, settings)
            line, passed = option_cell(source, source / "ours.gguf", family in same.split())
            yield f"{name}: {line}", passed
            if passed and family in same.split():
                written[name] = source
    if not quick:
        llama_cpp.convert([*written.values()])
        for name, source in written.items():
            yield compared_keys(name, source)


def compared_keys(name: str, source: Path) -> tuple[str, bool]:
    """The model's keys that both files have are equal, and so are the tensors."""
    paths = [source / f"{each}.gguf" for each in ("ours", "theirs")]
    ours, theirs = (gguf_file.header(path).fields for path in paths)
    prefix = ours["general.architecture"] + "."
    shared = [key for key in theirs if key.startswith(prefix) and key in ours]
    differing = [key.removeprefix(prefix) for key in shared if ours[key] != theirs[key]]
    first, second = (nf.checkpoints.load(path) for path in paths)
    for key in sorted(first.keys() | second.keys()):
        a, b = (np.asarray(each.get(key, np.nan), np.float32) for each in (first, second))
        if a.shape != b.shape or not np.allclose(a, b, rtol=1e-6, atol=0):
            differing.append(key)
    # The keys that only the converter writes must give the same model, too.
    configs = [StoredModel(path).config for path in paths]
    if not differing and configs[0].but(**_UNSET) != configs[1].but(**_UNSET):
        differing.append("config")
    line = f"{name}: differs from the converter's file in {differing or 'nothing'}"
    return line, differing == NOT_AS_CONVERTED.get(name, [])


def check_commands(scratch: Path, quick: bool) -> Checks:
    wide = {"hidden_size": 256, "intermediate_size": 256}
    own = {
        "gpt2": {"n_embd": 256, "intermediate_size": 1024, "n_inner": 1024},
        "qwen3_moe": {"moe_intermediate_size": 256},
    }
    own |= {name: {"head_dim": 64} for name in ("mistral", "mixtral")}
    output, f16 = scratch / "out.gguf", scratch / "f16.gguf"

    def source_of(family: str) -> Path:
        folder = scratch / f"wide {family}"
        return (
            folder if folder.exists() else saved_model(folder, family, wide | own.get(family, {}))
        )

    def cell(name: str, source: Path, flags: str) -> tuple[str, bool]:
        if refusal := quantized(source, flags, output):
            return f"{name}, {flags}: raises: {refusal}", flags in REFUSED_FLAGS
        ours = np.asarray(nf.llm.load_model(output, dense=True)(TOKENS[None])[0])
        packed = error_of(llama_cpp.logits(output, TOKENS), ours)
        # Rounded inputs could hide a small misreading, so llama.cpp also decodes the file first.
        decoded = error_of(llama_cpp.logits(llama_cpp.decoded(output), TOKENS), ours)
        line = f"{name}, {flags}: logits differ by {packed:.0e}, and once decoded by {decoded:.0e}"
        passed = packed < QUANTIZED_TOLERANCE and decoded < FP16_TOLERANCE
        return line, passed and flags not in REFUSED_FLAGS

    every = [*COMMANDS, *(("llama", flags) for flags in REFUSED_FLAGS)]
    for family, flags in [("llama", "--scheme q4_k --method rtn")] if quick else every:
        yield cell(family, source_of(family), flags)
    for family in () if quick else ("llama", "gpt2", "mixtral"):
        assert not quantized(source_of(family), "--scheme fp16 --method rtn", f16)
        yield cell(f"{family} from an fp16 file", f16, "--scheme q4_k --method rtn")


def with_tokenizer(folder: Path, settings: dict[str, Any], **options: Any) -> Path:
    """Write a tiny Llama with this tokenizer. Returns the file."""
    source = tiny.save_model(folder, architectures=["LlamaForCausalLM"], **options)
    output = tiny_tokenizers.saved(source, settings) / "ours.gguf"
    refusal = quantized(source, "--scheme fp16 --method rtn", output)
    assert not refusal, refusal
    return output


def same_text(name: str, source: Path, texts: list[str]) -> tuple[str, bool]:
    tokenizer, output = nf.llm.load_tokenizer(source), source / "ours.gguf"
    ids, printed, stops = llama_cpp.tokenized(output, texts)
    agree = sum(each == tokenizer.encode(text).ids for each, text in zip(ids, texts, strict=True))
    spaces = not any(tokenizers.SPACE * 2 in each for each in printed)
    stopping = {*StoredModel(source).stop_tokens} <= {*StoredModel(output).stop_tokens} <= {*stops}
    line = f"{name}: same ids for {agree} of {len(texts)} texts; stops at {stops}"
    return line, agree == len(texts) and spaces and stopping


def check_tokenizers(scratch: Path) -> Checks:
    options: Any = {"vocab_size": tiny_tokenizers.SIZE, "eos_token_id": [2, 5, 3, 4]}
    for name, (settings, pre) in tiny_tokenizers.WRITTEN.items():
        stops = {"eos_token_id": [2, 1]} if pre == "default" else {}
        with_tokenizer(scratch / name, settings, **options | stops)
        yield same_text(name, scratch / name, tiny_tokenizers.TEXTS)
    for cause, settings in tiny_tokenizers.NOT_WRITTEN.items():
        output = with_tokenizer(scratch / cause, settings, **options)
        try:
            yield f"{cause}: gives {llama_cpp.tokenized(output, ['the'])[0]}", False
        except llama_cpp.Refused:
            runs = np.isfinite(llama_cpp.logits(output, TOKENS)).all()
            yield f"{cause}: raises in llama.cpp on text, and runs on ids", bool(runs)


def check_real_vocabularies(scratch: Path) -> Checks:
    """numfmt reads each as the converter wrote it, and writes it back for llama.cpp."""
    jobs = []
    for name in REAL:
        path = llama_cpp.source_tree() / f"models/ggml-vocab-{name}.gguf"
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        lines = Path(f"{path}.out").read_text().splitlines()
        recorded = [[*map(int, line.split())] for line in lines]
        tokenizer, fields = nf.llm.load_tokenizer(path), gguf_file.header(path).fields
        found = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        yield f"{name}: same ids as recorded, for {len(texts)} texts", found == recorded
        options = {f"{end}_token_id": fields[f"{KEY}{end}_token_id"] for end in ("bos", "eos")}
        options["vocab_size"] = len(fields[KEY + "tokens"])
        with_tokenizer(scratch / name, tokenizers.read(fields), **options)
        yield same_text(f"{name}, written back", scratch / name, [*texts, tiny_tokenizers.TEXTS[1]])
        jobs.append((name, fields, gguf_file.header(scratch / name / "ours.gguf").fields))
    for name, theirs, ours in jobs:
        keys = [KEY + key for key in ("model", "tokens", "token_type", "merges", "eos_token_id")]
        for index, text in enumerate(theirs[KEY + "tokens"]):
            if text.startswith("[PAD"):  # the converter's type for its padding has changed
                theirs[KEY + "token_type"][index] = ours[KEY + "token_type"][index]
        differing = [key for key in keys if ours.get(key) != theirs.get(key)]
        yield (
            f"{name}: differs from the converter's vocabulary in {differing or 'nothing'}",
            not differing,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few cells, as in CI")
    parser.add_argument("--only", choices=["options", "commands", "tokenizers", "real"])
    arguments = parser.parse_args()
    os.environ["NUMFMT_NATIVE"] = "off"  # the kernels' own rounding would hide a small misreading
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "options": check_options(Path(scratch), arguments.quick),
            "commands": check_commands(Path(scratch), arguments.quick),
            "tokenizers": check_tokenizers(Path(scratch)),
            "real": iter(()) if arguments.quick else check_real_vocabularies(Path(scratch)),
        }
        for checks in [parts[arguments.only]] if arguments.only else parts.values():
            for line, passed in checks:
                print("ok  " if passed else "FAIL", line, flush=True)
                results.append(passed)
    print(f"{sum(results)} of {len(results)} GGUF checks passed")
    sys.exit(not all(results))
