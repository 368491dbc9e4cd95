"""`nfmt compare`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.options import (
    CALIBRATION_WINDOWS,
    DEFAULT_MODEL,
    Compute,
    Dtype,
    Length,
    Method,
    Model,
    Text,
    Windows,
    schemes_named,
)
from numfmt.cli.output import JsonFile, number, print_table, write_json
from numfmt.cli.plot import PlotFile, plot_kl_against_size
from numfmt.cli.progress import progress
from numfmt.cli.scoring import kl_text, print_setting, sampled, setting_of, text_tokens
from numfmt.cli.tune import tune_if_needed

if TYPE_CHECKING:
    from numfmt.llm import Llama
    from numfmt.quant import Scheme

DEFAULT_SCHEMES = ["fp8", "int8", "int4", "nvfp4", "mxfp4"]
_WORST_SHOWN = 3


def compare(
    model: Model = DEFAULT_MODEL,
    scheme: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Repeatable. An element format, such as e2m2, gets a bf16 scale per 32. "
            f"Default: {', '.join(DEFAULT_SCHEMES)}.",
        ),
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
    from numfmt.llm import compression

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
        scores = nf.llm.evaluate(original, [m for m, _ in variants], scored, on_window=advance)

    footprints = [compression.original_footprint(original), *(each for _, each in variants)]
    baseline, *rows = (
        _row(each, footprint, score)
        for each, footprint, score in zip([None, *schemes], footprints, scores, strict=True)
    )
    setting = setting_of(model, text, windows, length, dtype) | {"method": method}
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
        ]

    print_setting(setting)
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
