"""`nfmt bench serve`."""

import math
import os
from typing import Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.options import (
    DEFAULT_MODEL,
    MOST_BATCH,
    MOST_ROUNDS,
    MOST_TOKENS,
    Embeddings,
    KvScheme,
    embedding_scheme,
    listed,
    real,
    schemes_named,
)
from numfmt.cli.output import JsonFile, count, print_table, protect, say, write_json
from numfmt.cli.progress import progress
from numfmt.cli.tune import tune_if_needed

_SCHEMES = ["fp8", "int4", "nvfp4"]
_BATCHES = [1, 8]


def serve(
    model: Annotated[
        str,
        typer.Argument(help="A hub name or folder; or tiny, 1B, 3B, 8B or 70B for random weights."),
    ] = DEFAULT_MODEL,
    scheme: Annotated[
        list[str] | None,
        listed(f"One or several. Default: {', '.join(_SCHEMES)}."),
    ] = None,
    batch: Annotated[list[str] | None, listed("One or several. Default: 1 and 8.", "N")] = None,
    prompt: Annotated[int, count("Tokens to prefill.", MOST_TOKENS)] = 128,
    tokens: Annotated[int, count("Tokens to decode.", MOST_TOKENS)] = 32,
    rounds: Annotated[int, count("Timed turns that each variant gets.", MOST_ROUNDS)] = 5,
    activations: Annotated[
        str | None, typer.Option(metavar="NAME", help="Quantize activations too: fp8 or int8.")
    ] = None,
    embeddings: Embeddings = None,
    kv: KvScheme = None,
    memory: Annotated[
        float | None,
        real("What must fit. Default: the device's.", 10**6, "GB"),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time prefill and decode in bf16 and in each scheme, and say what each buys here.

    A quantized checkpoint is timed as it is stored, against its own weights in bf16.

    Example: nfmt bench serve 1B --scheme nvfp4 --batch 1,16
    """
    protect([json_file], model)
    if odd := [n for n in batch or () if not (n.isdecimal() and 1 <= int(n) <= MOST_BATCH)]:
        raise ValueError(f"--batch is from 1 to {MOST_BATCH}, not {odd[0]}")
    schemes = schemes_named(scheme or _SCHEMES, None)
    inputs = None if activations is None else nf.get_scheme(activations)
    ends = embedding_scheme(embeddings)
    import jax

    from numfmt.bench import hardware, serving
    from numfmt.checkpoints.reading import Checkpoint
    from numfmt.llm.cache import cache_scheme

    cached = None if kv is None else cache_scheme(kv)
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    tune_if_needed(dtype)
    loaded, stored, weights = _load(model, prompt + tokens, dtype, hardware.memory_bytes())
    if stored is not None and not scheme:
        if activations or embeddings:
            option = "--activations" if activations else "--embeddings"
            raise ValueError(f"{model} is timed as it is stored; {option} needs --scheme")
        schemes = []
    budget = min(hardware.memory_bytes(), math.inf if memory is None else memory * 1e9)
    meter = hardware.energy_meter()
    setup = serving.Setup(prompt, tokens, rounds, budget, hardware.bandwidth(), meter)
    rows, too_large = [], []
    with progress() as stage:
        variants = serving.variants(
            loaded, schemes, inputs, ends, cached, stage("Quantizing", len(schemes))
        )
        if stored is not None:
            variants.append(serving.stored_variant(stored, cached, Checkpoint(model)))
        del loaded, stored
        for size in sorted(set(map(int, batch or _BATCHES))):
            group = [each for each in variants if serving.fits(each, size, setup)]
            too_large += [size] * (not group)
            if group:
                advance = stage(f"Batch {size}", len(group) * (1 + rounds))
                alone = {"beyond_bf16": group[0].name != serving.BASELINE}
                rows += [row | alone for row in serving.measure(group, size, setup, advance)]
    if not rows:
        raise ValueError(f"no variant fits in {budget / 1e9:.3g} GB at batch {too_large[0]}")

    names = [each.name for each in variants if each.name != serving.BASELINE]
    result = {
        "model": model,
        "weights": weights,
        "device": jax.devices()[0].device_kind,
        "dtype": dtype,
        "prompt": prompt,
        "tokens": tokens,
        "activations": activations,
        "embeddings": embeddings,
        "kv": kv,
        "bandwidth_gb_s": setup.bandwidth / 1e9,
        "energy": meter.source if meter else "not measured",
        "rows": rows,
        "batches_that_fit_nothing": too_large,
        "verdicts": [serving.verdict(name, rows) for name in names],
    }
    _print(result)
    write_json(json_file, result)


def _load(source: str, positions: int, dtype: str, memory: int) -> tuple[Any, Any, str]:
    """The dense model; the model as stored, if quantized; and where the weights are from."""
    import jax

    from numfmt.llm import loading, sizes

    named = None if os.path.isdir(source) else sizes.NAMED_SIZES.get(source.lower())
    config = named or loading.load_config(source)
    if positions > config.max_length:
        raise ValueError(
            f"--prompt and --tokens exceed the {config.max_length} positions of {source}"
        )
    if (size := 2 * sizes.parameter_count(config)) > memory:
        raise ValueError(
            f"{source} takes {size / 1e9:.0f} GB in bf16, and this device has {memory / 1e9:.0f}; "
            "nfmt plan gives bounds without running"
        )
    if named:
        return sizes.random_model(named, dtype), None, "random"
    dense = loading.load_model(source, dtype=dtype, dense=True)
    if not loading.is_quantized(source):
        return dense, None, "trained"
    dense = jax.tree.map(lambda leaf: leaf.astype("bfloat16"), dense)
    return dense, loading.load_model(source, dtype=dtype), "trained"


def _cells(row: dict[str, Any]) -> list[str]:
    def rate(phase: dict[str, Any]) -> str:
        return "{:.1f} ({:.1f}-{:.1f})".format(phase["tokens_per_second"], *phase["quartiles"])

    efficiency = row["decode"]["tokens_per_joule"]
    return [
        row["scheme"],
        row["backend"],
        str(row["batch"]),
        *(f"{row[key] / 1e6:.1f}" for key in ("weight_bytes", "linear_bytes", "kv_bytes")),
        rate(row["prefill"]),
        rate(row["decode"]),
        "not measured" if efficiency is None else f"{efficiency:.2f}",
        f"{row['decode']['bandwidth_share']:.0%}",
    ]


def _print(result: dict[str, Any]) -> None:
    say("{model} ({weights} weights) on {device}, computed in {dtype}".format(**result))
    say("{prompt} prompt and {tokens} new tokens; medians, with quartiles".format(**result))
    say("Bandwidth: {bandwidth_gb_s:.0f} GB/s measured. Energy: {energy}.".format(**result))
    headers = ["Scheme", "Back end", "Batch", "Weights MB", "Linear MB", "KV MB", "Prefill tok/s"]
    headers += ["Decode tok/s", "Decode tok/J", "Bandwidth"]
    for beyond in (False, True):
        if rows := [row for row in result["rows"] if row["beyond_bf16"] == beyond]:
            if beyond:
                say("Batches that fit only in a smaller format:")
            print_table(headers, map(_cells, rows), left=2)
    for size in result["batches_that_fit_nothing"]:
        say(f"Batch {size} does not fit in any format.")
    for verdict in result["verdicts"]:
        say("{scheme} buys {buys}: {because}.".format(**verdict))
