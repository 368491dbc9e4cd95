"""`nfmt eval`."""

import dataclasses
from typing import Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.options import (
    Compute,
    Dtype,
    Field,
    KvScheme,
    Length,
    Model,
    Text,
    Windows,
    corpus_of,
)
from numfmt.cli.output import JsonFile, protect, say, write_json
from numfmt.cli.progress import progress
from numfmt.cli.scoring import (
    check_length,
    kl_text,
    print_setting,
    sampled,
    setting_of,
    text_tokens,
)
from numfmt.cli.tune import tune_if_needed


def evaluate(
    model: Model,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to measure KL from.")
    ] = None,
    kv: KvScheme = None,
    text: Text = None,
    field: Field = None,
    windows: Windows = 8,
    length: Length = 256,
    dtype: Compute = Dtype.float32,
    json_file: JsonFile = None,
) -> None:
    """Measure a model's perplexity, and its KL divergence from a reference.

    Example: nfmt eval ./tuned --reference HuggingFaceTB/SmolLM2-135M --text book.txt
    """
    from numfmt.llm import cache

    protect([json_file], model, reference, text)
    kv_scheme = None if kv is None else cache.cache_scheme(kv)
    reference = reference or (model if kv else None)  # the same model, with a plain cache
    sources = [model] if reference is None else [reference, model]
    if reference is not None:
        _check_comparable(reference, model, length)
    tokens = text_tokens(sources[0], corpus_of(text, field, sources[0]), windows, length)
    tune_if_needed(dtype)
    loaded = {source: nf.llm.load_model(source, dtype=dtype.value) for source in set(sources)}
    first, *others = (loaded[source] for source in sources)
    with progress() as stage:
        scored = sampled(first, windows, length, stage) if tokens is None else tokens
        advance = stage("Scoring", windows * len(sources))
        scores = nf.llm.evaluate(first, others, scored, kv=kv_scheme, on_window=advance)

    setting = setting_of(sources[0], text, windows, length, dtype) | {"model": model}
    result: dict[str, Any] = dataclasses.asdict(scores[-1])
    print_setting(setting)
    if kv is not None:
        say(f"KV cache: {kv}; the reference's is not quantized")
    say(f"Perplexity: {result['perplexity']:.3f}")
    if reference is None:
        result = dict.fromkeys(result) | {"perplexity": result["perplexity"]}
    else:
        result["reference_perplexity"] = scores[0].perplexity
        say(f"Reference: {reference}, perplexity {scores[0].perplexity:.3f}")
        say(f"KL from the reference: {kl_text(result)} nats a token")
        say(f"Top-1 agreement: {result['top1_agreement']:.1%}")
    write_json(json_file, setting | {"reference": reference, "kv": kv} | result)


def _check_comparable(reference: str, model: str, length: int) -> None:
    check_length(model, length)
    sizes = [nf.llm.loading.load_config(source).vocab_size for source in (reference, model)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"KL needs one vocabulary, but the two have {sizes[0]} and {sizes[1]} ids")
