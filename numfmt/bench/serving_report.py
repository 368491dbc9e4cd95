"""Prefill and decode of a model in bf16 and in each scheme, and what each buys."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax

from numfmt import defaults
from numfmt.bench import hardware, serving
from numfmt.checkpoints.containers.folder import Source
from numfmt.llm import loading, sizes
from numfmt.llm.layers.cache import cache_scheme
from numfmt.llm.memory import device_memory
from numfmt.llm.stored import StoredModel
from numfmt.pipeline import options
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Parts, Progress, Report, Table, stages


class Serving(Report):
    def _parts(self) -> Parts:
        yield "{model} ({weights} weights) on {device}, computed in {dtype}".format(**self)
        yield "{prompt} prompt and {tokens} new tokens; medians, with quartiles".format(**self)
        yield "Bandwidth: {bandwidth_gb_s:.0f} GB/s measured. Energy: {energy}.".format(**self)
        headers = [
            "Scheme",
            "Back end",
            "Batch",
            "Weights MB",
            "Linear MB",
            "KV MB",
            "Prefill tok/s",
        ]
        headers += ["Decode tok/s", "Decode tok/J", "Bandwidth"]
        for beyond in (False, True):
            if rows := [row for row in self["rows"] if row["beyond_bf16"] == beyond]:
                if beyond:
                    yield "Batches that fit only in a smaller format:"
                yield Table(headers, map(_cells, rows), left=2)
        for size in self["batches_that_fit_nothing"]:
            yield f"Batch {size} does not fit in any format."
        for verdict in self["verdicts"]:
            yield "{scheme} buys {buys}: {because}.".format(**verdict)


def time_serving(
    model: Source = defaults.MODEL,
    schemes: options.Schemes | None = None,
    *,
    batches: Sequence[int] = (1, 8),
    prompt: int = 128,
    tokens: int = 32,
    rounds: int = 5,
    activations: SchemeLike | None = None,
    embeddings: SchemeLike | None = None,
    kv: SchemeLike | None = None,
    memory: float | None = None,
    progress: Progress | None = None,
) -> Report:
    """What `nfmt bench serve` does. `memory` is in GB.

    Returns:
      `rows`, one for each scheme and batch, and `verdicts`.

    Raises:
      ValueError: if the model cannot be run, or fits in no format.
    """
    for size in batches:
        defaults.check_ranges(batch=size)
    defaults.check_ranges(prompt=prompt, tokens=tokens, rounds=rounds, memory=memory)
    given, stage = schemes, stages(progress)
    storages = options.storages(given or defaults.SERVED_SCHEMES)
    inputs, ends = options.optional_scheme(activations), options.optional_scheme(embeddings)
    cached = None if kv is None else cache_scheme(kv)
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    files = StoredModel(model)
    loaded, stored, weights = _load(files, prompt + tokens, dtype, device_memory())
    if stored is not None and not given:
        if activations or embeddings:
            option = "--activations" if activations else "--embeddings"
            raise ValueError(f"{model} is timed as it is stored; {option} needs --scheme")
        storages = []
    budget = min(device_memory(), math.inf if memory is None else memory * 1e9)
    meter = hardware.energy_meter()
    setup = serving.Setup(prompt, tokens, rounds, budget, meter)
    first_bandwidth = hardware.bandwidth()  # A shared machine may be busy at either end.
    rows, too_large = [], []
    variants = serving.variants(
        loaded, storages, inputs, ends, cached, stage("Quantizing", len(storages))
    )
    if stored is not None:
        variants.append(serving.stored_variant(stored, cached, files.checkpoint))
    del loaded, stored
    for size in sorted(set(batches)):
        group = [each for each in variants if serving.fits(each, size, setup)]
        too_large += [size] * (not group)
        if group:
            advance = stage(f"Batch {size}", len(group) * (1 + rounds))
            alone = {"beyond_bf16": group[0].name != serving.BASELINE}
            rows += [row | alone for row in serving.measure(group, size, setup, advance)]
    if not rows:
        raise ValueError(f"no variant fits in {budget / 1e9:.3g} GB at batch {too_large[0]}")
    bandwidth = serving.with_bandwidth_shares(rows, max(first_bandwidth, hardware.bandwidth()))

    names = [each.name for each in variants if each.name != serving.BASELINE]
    result = {
        "model": str(model),
        "weights": weights,
        "device": jax.devices()[0].device_kind,
        "dtype": dtype,
        "prompt": prompt,
        "tokens": tokens,
        "activations": inputs and inputs.name,
        "embeddings": ends and ends.name,
        "kv": cached and cached.name,
        "bandwidth_gb_s": bandwidth / 1e9,
        "energy": meter.source if meter else "not measured",
        "rows": rows,
        "batches_that_fit_nothing": too_large,
        "verdicts": [serving.verdict(name, rows) for name in names],
    }
    return Serving(result)


def _load(model: StoredModel, positions: int, dtype: str, memory: int) -> tuple[Any, Any, str]:
    """The dense model; the model as stored, if quantized; and where the weights are from."""
    source = str(model)
    named = None if os.path.isdir(source) else sizes.NAMED_SIZES.get(source.lower())
    config = named or model.config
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
    dense = loading.read_decoder(model, dtype=dtype, dense=True)
    if not model.is_quantized:
        return dense, None, "trained"
    dense = jax.tree.map(lambda leaf: leaf.astype("bfloat16"), dense)
    return dense, loading.read_decoder(model, dtype=dtype), "trained"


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
