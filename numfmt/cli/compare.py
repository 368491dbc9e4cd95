"""`nfmt compare`."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.options import (
    CALIBRATION_WINDOWS,
    DEFAULT_MODEL,
    MOST_BLOCK,
    Compute,
    Dtype,
    Embeddings,
    Field,
    Length,
    Method,
    Model,
    Text,
    Windows,
    corpus_of,
    embedding_scheme,
    listed,
    schemes_named,
)
from numfmt.cli.output import (
    JsonFile,
    count,
    number,
    print_table,
    protect,
    say,
    write_json,
)
from numfmt.cli.plot import PlotFile, plot_kl_against_size
from numfmt.cli.progress import progress
from numfmt.cli.scoring import kl_text, print_setting, sampled, setting_of, text_tokens
from numfmt.cli.tune import tune_if_needed

if TYPE_CHECKING:
    from numfmt.llm import Llama
    from numfmt.quant import Scheme

DEFAULT_SCHEMES = ["fp8", "int8", "int4", "nvfp4", "mxfp4"]
_WORST_SHOWN = 3
_TIMED_TOKENS, _TIMED_ROUNDS = 16, 5


def compare(
    model: Model = DEFAULT_MODEL,
    scheme: Annotated[
        list[str] | None,
        listed(
            "One or several. An element format, such as e2m2, gets a bf16 scale per 32. "
            f"Default: {', '.join(DEFAULT_SCHEMES)}."
        ),
    ] = None,
    block: Annotated[
        int | None, count("Block length for int4, nvfp4, mx* and nf4.", MOST_BLOCK)
    ] = None,
    method: Annotated[
        Method, typer.Option(help="Any but rtn calibrates, on 16 windows that are not scored.")
    ] = Method.rtn,
    embeddings: Embeddings = None,
    activations: Annotated[
        str | None, typer.Option(metavar="NAME", help="Round the layers' inputs too: int8 or fp8.")
    ] = None,
    text: Text = None,
    field: Field = None,
    windows: Windows = 8,
    length: Length = 256,
    dtype: Compute = Dtype.float32,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Show what each scheme would save and cost on a model, and how fast it decodes here.

    Example: nfmt compare --scheme int4,nvfp4 --plot kl.png
    """
    protect([json_file, plot], model, text)
    schemes = schemes_named(scheme or DEFAULT_SCHEMES, block)
    ends, inputs = embedding_scheme(embeddings), activations and nf.get_scheme(activations)
    from numfmt.bench import serving
    from numfmt.llm import calibration, compression, packing

    if inputs and method != Method.rtn:
        raise ValueError("--activations goes with --method rtn here; nfmt quantize calibrates both")
    if method == Method.smoothquant:
        raise ValueError("smoothquant is for quantized activations, which nfmt quantize has")
    unseen = CALIBRATION_WINDOWS * (method != Method.rtn)
    calibration.check_fits(nf.llm.loading.load_config(model), unseen, length)
    tokens = text_tokens(model, corpus_of(text, field, model), windows, length, unseen)
    if tokens is not None and unseen and len(tokens) == windows:
        raise ValueError(f"{text} has no window left to calibrate on; lower --windows or --length")
    if nf.llm.loading.is_quantized(model):
        raise ValueError(f"{model} is already quantized; nfmt eval scores it against a reference")
    tune_if_needed(dtype)
    original = nf.llm.load_model(model, dtype=dtype.value, dense=True)
    dense, layers = packing.packed(original), len(compression.block_kernels(original))
    shared, saved = packing.quantize_embeddings(original, ends) if ends else (dense, 0)
    # Compiling leaves a core idle, so other work runs beside it. Timing runs alone.
    with progress() as stage, ThreadPoolExecutor(2) as pool:
        samples = sampled(dense, windows, length, stage) if tokens is None else tokens[:windows]
        scored = pool.submit(list, samples)
        spare = None if tokens is None else tokens[windows:]
        convert = _converter(original, len(schemes), method, inputs or None, spare, length, stage)
        footprints, models = [compression.original_footprint(original)], [dense]
        turns = [pool.submit(serving.decode_turn, dense, _TIMED_TOKENS)]
        for small, footprint in map(convert, schemes):
            models.append(packing.with_embeddings(small, shared))
            footprints.append(
                dataclasses.replace(footprint, model_bytes=footprint.model_bytes - saved)
            )
            turns.append(pool.submit(serving.decode_turn, models[-1], _TIMED_TOKENS))
        advance = stage("Scoring", windows * len(models))
        scores = nf.llm.evaluate(dense, models[1:], scored.result(), on_window=advance)
        rates = _decode_rates([turn.result() for turn in turns], stage("Timing", _TIMED_ROUNDS))

    choices = [packing.backend_of(each) for each in models]
    baseline, *rows = (
        _row(each, footprint, score)
        | {"backend": choice.implementation, "decode_tokens_per_second": rate}
        for each, footprint, score, choice, rate in zip(
            [None, *schemes], footprints, scores, choices, rates, strict=True
        )
    )
    setting = setting_of(model, text, windows, length, dtype) | {"method": method}
    setting |= {"embeddings": ends and ends.name, "activations": inputs and inputs.name}
    setting |= {"backend": choices[-1].implementation, "backend_reason": choices[-1].reason}
    _print_comparison(setting, layers, baseline, rows)
    write_json(json_file, setting | {"original": baseline, "rows": rows})
    if plot is not None:
        plot_kl_against_size(plot, setting, baseline, rows)


def _converter(
    model: "Llama",
    count: int,
    method: Method,
    inputs: "Scheme | None",
    tokens: Any,
    length: int,
    stage: Any,
) -> Callable[["Scheme"], tuple["Llama", Any]]:
    """A function that gives the model in one of `count` schemes, and its footprint."""
    from numfmt.llm import compression, quantizing, sensitivity

    weights = None
    if method != Method.rtn and tokens is None:
        tokens = quantizing.own_samples(model, CALIBRATION_WINDOWS, length, stage)
    if method == Method.auto:
        weights = sensitivity.sensitivities(model, tokens, stage("Weighing tokens", len(tokens)))
    advance = stage("Quantizing", len(compression.block_kernels(model)) * count)

    def convert(scheme: "Scheme") -> tuple["Llama", Any]:
        if method == Method.rtn or scheme.name == "bf16" or scheme.name.startswith("lossless"):
            return compression.quantize_blocks(model, scheme, advance, inputs)
        return compression.calibrate_blocks(model, scheme, method, tokens, weights, advance)

    return convert


def _decode_rates(turns: list[Callable[[], float]], on_round: Callable[[], None]) -> list[float]:
    """Medians, with the models taking turns so that a slow spell hits them all."""
    rounds = []
    for _ in range(_TIMED_ROUNDS):
        rounds.append([turn() for turn in turns])
        on_round()
    return [_TIMED_TOKENS / statistics.median(own) for own in zip(*rounds, strict=True)]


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


def _print_comparison(setting: dict, layers: int, baseline: dict, rows: list[dict]) -> None:
    from numfmt.quant.scheme import block_text

    def cells(row: dict[str, Any]) -> list[str]:
        return [
            row["scheme"],
            block_text(row["block"]) if row["block"] else "-",
            number(row["bits_per_weight"], ".2f"),
            number(row["model_bytes"] / 1e6, ".1f"),
            number(row["sqnr_db"] if math.isfinite(row["sqnr_db"]) else None, ".1f"),
            "-" if row is baseline else kl_text(row),
            number(row["perplexity"], ".3f"),
            number(row["top1_agreement"], ".1%"),
            number(row["decode_tokens_per_second"], ".0f"),
            row["backend"],
        ]

    print_setting(setting)
    if setting["method"] != Method.rtn:
        say("Method: {method}, calibrated on other windows".format(**setting))
    headers = ["Scheme", "Block", "Bits", "Size MB", "SQNR dB", "KL ± s.e.", "Perplexity", "Top-1"]
    for part in "embeddings", "activations":
        if setting[part]:
            say(f"{part.capitalize()}: {setting[part]}, in every row but the original")
    headers += ["Tokens/s", "Back end"]
    print_table(headers, map(cells, [baseline, *rows]))
    say(f"Bits and SQNR cover the {layers} quantized layers; size is the whole model's.")
    say("Tokens/s is decoding at batch 1. Back end {backend}: {backend_reason}.".format(**setting))
    if setting["method"] == Method.awq:  # it rescales the weights, so they have no SQNR
        return
    say("Worst layers, by SQNR in dB:")
    for row in rows:
        worst = [
            f"{w['layer'].removeprefix('layers/')} {w['sqnr_db']:.1f}" for w in row["worst_layers"]
        ]
        say(f"  {row['scheme']:<10} {', '.join(worst) or 'none: every layer is exact'}")
