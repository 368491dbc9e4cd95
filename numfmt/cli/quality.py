"""`nfmt compare` and `nfmt eval`."""

import dataclasses
import enum
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.bench import tune_if_needed
from numfmt.cli.output import JsonFile, block_text, number, print_table, write_json
from numfmt.cli.plot import PlotFile, plot_kl_against_size
from numfmt.cli.progress import progress

if TYPE_CHECKING:
    import numpy as np

    from numfmt.llm import Llama
    from numfmt.quant import Scheme

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_SCHEMES = ["fp8", "int8", "int4", "nvfp4", "mxfp4"]
CALIBRATION_WINDOWS = 16
_WORST_SHOWN = 3


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class Method(enum.StrEnum):
    rtn = "rtn"
    gptq = "gptq"
    awq = "awq"
    smoothquant = "smoothquant"
    auto = "auto"


Model = Annotated[str, typer.Argument(help="A hub name, or a folder of safetensors.")]
Text = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Text or .jsonl to score; else seeded samples from the model."
    ),
]
Windows = Annotated[int, typer.Option(min=1, metavar="N", help="Windows to score.")]
Length = Annotated[int, typer.Option(min=2, metavar="N", help="Tokens in a window.")]
Compute = Annotated[Dtype, typer.Option(help="The type that the model computes in.")]
KvScheme = Annotated[
    str | None, typer.Option(metavar="NAME", help="Hold the KV cache in this scheme: fp8 or int8.")
]


def compare(
    model: Model = DEFAULT_MODEL,
    scheme: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Repeatable. Default: {', '.join(DEFAULT_SCHEMES)}."),
    ] = None,
    block: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Block length for int4, nvfp4, mx* and nf4."),
    ] = None,
    method: Annotated[
        Method, typer.Option(help="Any but rtn calibrates, on 16 windows that are not scored.")
    ] = Method.rtn,
    text: Text = None,
    windows: Windows = 8,
    length: Length = 256,
    dtype: Compute = Dtype.float32,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Show what each scheme would save and cost on a model's linear layers.

    Example: nfmt compare --scheme int4 --scheme nvfp4 --plot kl.png
    """
    schemes = schemes_named(scheme or DEFAULT_SCHEMES, block)
    from numfmt.llm import compression, evaluation

    if method == Method.smoothquant:
        raise ValueError("smoothquant is for quantized activations, which nfmt quantize has")
    unseen = CALIBRATION_WINDOWS * (method != Method.rtn)
    tokens = text_tokens(model, text, windows, length, unseen)
    if tokens is not None and unseen and len(tokens) == windows:
        raise ValueError(f"{text} has no window left to calibrate on; lower --windows or --length")
    if nf.llm.loading.is_quantized(model):
        raise ValueError(f"{model} is already quantized; nfmt eval scores it against a reference")
    tune_if_needed(dtype)
    original = nf.llm.load_model(model, dtype=dtype.value, dense=True)
    with progress() as stage:
        scored = sampled(original, windows, length, stage) if tokens is None else tokens[:windows]
        layers = len(compression.block_kernels(original))
        spare = None if tokens is None else tokens[windows:]
        variants = _variants(original, schemes, method, spare, length, stage)
        advance = stage("Scoring", windows * (len(schemes) + 1))
        scores = evaluation.evaluate(original, [each for each, _ in variants], scored, advance)

    footprints = [compression.original_footprint(original), *(each for _, each in variants)]
    baseline, *rows = (
        _row(each, footprint, score)
        for each, footprint, score in zip([None, *schemes], footprints, scores, strict=True)
    )
    setting = _setting(model, text, windows, length, dtype) | {"method": method}
    _print_comparison(setting, layers, baseline, rows)
    write_json(json_file, setting | {"original": baseline, "rows": rows})
    if plot is not None:
        plot_kl_against_size(plot, setting, baseline, rows)


def _variants(
    model: "Llama", schemes: list["Scheme"], method: Method, tokens: Any, length: int, stage: Any
) -> list[Any]:
    from numfmt.llm import compression, quantizing, sensitivity

    weights = None
    if method != Method.rtn and tokens is None:
        tokens = quantizing.own_samples(model, CALIBRATION_WINDOWS, length, stage)
    if method == Method.auto:
        weights = sensitivity.sensitivities(model, tokens, stage("Weighing tokens", len(tokens)))
    advance = stage("Quantizing", len(compression.block_kernels(model)) * len(schemes))
    return [
        compression.quantize_blocks(model, each, advance)
        if method == Method.rtn or each.name == "bf16" or each.name.startswith("lossless")
        else compression.calibrate_blocks(model, each, method, tokens, weights, advance)
        for each in schemes
    ]


def evaluate(
    model: Model,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to measure KL from.")
    ] = None,
    kv: KvScheme = None,
    text: Text = None,
    windows: Windows = 8,
    length: Length = 256,
    dtype: Compute = Dtype.float32,
    json_file: JsonFile = None,
) -> None:
    """Measure a model's perplexity, and its KL divergence from a reference.

    Example: nfmt eval ./tuned --reference HuggingFaceTB/SmolLM2-135M --text book.txt
    """
    from numfmt.llm import cache, evaluation

    kv_scheme = None if kv is None else cache.cache_scheme(kv)
    reference = reference or (model if kv else None)  # the same model, with a plain cache
    sources = [model] if reference is None else [reference, model]
    if reference is not None:
        _check_comparable(reference, model, length)
    tokens = text_tokens(sources[0], text, windows, length)
    tune_if_needed(dtype)
    loaded = {source: nf.llm.load_model(source, dtype=dtype.value) for source in set(sources)}
    first, *others = (loaded[source] for source in sources)
    with progress() as stage:
        scored = sampled(first, windows, length, stage) if tokens is None else tokens
        advance = stage("Scoring", windows * len(sources))
        scores = evaluation.evaluate(first, others, scored, advance, kv_scheme)

    setting = _setting(sources[0], text, windows, length, dtype) | {"model": model}
    result: dict[str, Any] = dataclasses.asdict(scores[-1])
    _print_setting(setting)
    if kv is not None:
        print(f"KV cache: {kv}; the reference's is not quantized")
    print(f"Perplexity: {result['perplexity']:.3f}")
    if reference is None:
        result = dict.fromkeys(result) | {"perplexity": result["perplexity"]}
    else:
        result["reference_perplexity"] = scores[0].perplexity
        print(f"Reference: {reference}, perplexity {scores[0].perplexity:.3f}")
        print(f"KL from the reference: {kl_text(result)} nats a token")
        print(f"Top-1 agreement: {result['top1_agreement']:.1%}")
    write_json(json_file, setting | {"reference": reference, "kv": kv} | result)


def schemes_named(names: list[str], block: int | None) -> list["Scheme"]:
    from numfmt.llm.compression import scheme_named

    schemes = [scheme_named(name) for name in dict.fromkeys(map(str.lower, names))]
    if block is None:
        return schemes
    if not any(isinstance(each.block, int) for each in schemes):
        raise ValueError(f"--block does not apply to {', '.join(names)}, only to schemes like int4")
    return [nf.get_scheme(s, block=block) if isinstance(s.block, int) else s for s in schemes]


def _check_length(source: str, length: int) -> None:
    limit = nf.llm.loading.load_config(source).max_length
    if length > limit:
        raise ValueError(f"--length {length} is over the {limit} positions of {source}")


def _check_comparable(reference: str, model: str, length: int) -> None:
    _check_length(model, length)
    sizes = [nf.llm.loading.load_config(source).vocab_size for source in (reference, model)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"KL needs one vocabulary, but the two have {sizes[0]} and {sizes[1]} ids")


def text_tokens(
    source: str, text: Path | None, windows: int, length: int, spare: int = 0
) -> "np.ndarray | None":
    """Check the options and read any text, before the weights are fetched."""
    from numfmt.llm.text import text_windows

    _check_length(source, length)
    if text is None:
        return None
    return text_windows(text, nf.llm.load_tokenizer(source), windows, length, spare)


def sampled(model: "Llama", windows: int, length: int, stage: Any) -> Iterable["np.ndarray"]:
    from numfmt.llm.text import sampled_windows

    return sampled_windows(model, windows, length, stage("Sampling", windows * (length - 1)))


def _setting(model: str, text: Path | None, windows: int, length: int, dtype: str) -> dict:
    from numfmt.llm.text import SEED

    source = f"samples from {model} itself (seed {SEED})" if text is None else str(text)
    return {"model": model, "text": source, "windows": windows, "length": length, "dtype": dtype}


def _row(scheme: "Scheme | None", footprint: Any, score: Any) -> dict[str, Any]:
    sizes = dataclasses.asdict(footprint)
    worst = sorted(sizes.pop("layer_sqnr_db").items(), key=lambda item: item[1])[:_WORST_SHOWN]
    return {
        "scheme": "original" if scheme is None else scheme.name,
        "block": None if scheme is None or scheme.scale_format is None else scheme.block,
        **sizes,
        **dataclasses.asdict(score),
        "worst_layers": [{"layer": name, "sqnr_db": db} for name, db in worst if db != math.inf],
    }


def kl_text(row: dict[str, Any]) -> str:
    error = row["kl_standard_error"]
    return f"{row['kl']:.4f}" + ("" if math.isnan(error) else f" ± {error:.4f}")


def _print_setting(setting: dict[str, Any]) -> None:
    print("Model: {model}, computed in {dtype}".format(**setting))
    print("Text: {text}; {windows} windows of {length} tokens".format(**setting))


def _print_comparison(setting: dict, layers: int, baseline: dict, rows: list[dict]) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        return [
            row["scheme"],
            block_text(row["block"]),
            number(row["bits_per_weight"], ".2f"),
            number(row["model_bytes"] / 1e6, ".1f"),
            number(row["sqnr_db"] if math.isfinite(row["sqnr_db"]) else None, ".1f"),
            "-" if row is baseline else kl_text(row),
            number(row["perplexity"], ".3f"),
            number(row["top1_agreement"], ".1%"),
        ]

    _print_setting(setting)
    if setting["method"] != Method.rtn:
        print("Method: {method}, calibrated on other windows".format(**setting))
    headers = ["Scheme", "Block", "Bits", "Size MB", "SQNR dB", "KL ± s.e.", "Perplexity", "Top-1"]
    print_table(headers, map(cells, [baseline, *rows]))
    print(f"Bits and SQNR cover the {layers} quantized layers; size is the whole model's.")
    if setting["method"] == Method.awq:  # it rescales the weights, so they have no SQNR
        return
    print("Worst layers, by SQNR in dB:")
    for row in rows:
        worst = [
            f"{w['layer'].removeprefix('layers/')} {w['sqnr_db']:.1f}" for w in row["worst_layers"]
        ]
        print(f"  {row['scheme']:<10} {', '.join(worst) or 'none: every layer is exact'}")
