"""A stored model's perplexity, and its distance from a reference."""

import dataclasses
from typing import Any

from jax.typing import DTypeLike

from numfmt.checkpoints.containers.folder import Source
from numfmt.llm import evaluate, loading
from numfmt.llm.layers import cache
from numfmt.pipeline import options, scoring
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Parts, Progress, Report, stages


class Evaluation(Report):
    def _parts(self) -> Parts:
        yield from scoring.setting_text(self)
        if self.kv is not None:
            yield f"KV cache: {self.kv}; the reference's is not quantized"
        yield f"Perplexity: {self.perplexity:.3f}"
        if self.reference is not None:
            yield f"Reference: {self.reference}, perplexity {self.reference_perplexity:.3f}"
            yield f"KL from the reference: {scoring.kl_text(self)} nats a token"
            yield f"Top-1 agreement: {self.top1_agreement:.1%}"


def evaluate_checkpoint(
    model: Source,
    reference: Source | None = None,
    *,
    kv: SchemeLike | None = None,
    text: Source | None = None,
    field: str | None = None,
    windows: int = 8,
    length: int = 256,
    dtype: DTypeLike = "float32",
    progress: Progress | None = None,
) -> Report:
    """Score a stored model, with the options of `compare`. `kv` is a scheme for its cache.

    Returns:
      `perplexity`; and with a reference or `kv`, also `kl`, `kl_standard_error`, `top1_agreement`
      and `reference_perplexity`.

    Raises:
      ValueError: if a model cannot be run, or the two have different vocabularies.
    """
    options.check_windows(windows, length)
    kv_scheme, stage = None if kv is None else cache.cache_scheme(kv), stages(progress)
    reference = reference or (model if kv else None)  # the same model, with a plain cache
    sources = [model] if reference is None else [reference, model]
    corpus = options.corpus_of(text, field, sources[0])
    configs = [loading.load_config(source) for source in sources]
    for source, config in zip(sources, configs, strict=True):
        scoring.check_length(source, config, length)
    if (sizes := [config.vocab_size for config in configs])[0] != sizes[-1]:
        raise ValueError(f"KL needs one vocabulary, but the two have {sizes[0]} and {sizes[1]} ids")
    tokens = scoring.text_tokens(sources[0], corpus, windows, length)
    loaded = {
        s: options.loaded(s, samples=tokens is None and s == sources[0], dtype=dtype)
        for s in set(sources)
    }
    first, *others = (loaded[source] for source in sources)
    scored = scoring.sampled(first, windows, length, stage) if tokens is None else tokens
    advance = stage("Scoring", windows * len(sources))
    scores = evaluate(first, others, scored, kv=kv_scheme, on_window=advance)

    result: dict[str, Any] = dataclasses.asdict(scores[-1])
    if reference is None:
        result = dict.fromkeys(result) | {"perplexity": result["perplexity"]}
    else:
        result["reference_perplexity"] = scores[0].perplexity
    return Evaluation(
        scoring.setting_of(sources[0], text, windows, length, dtype),
        model=str(model),
        reference=reference and str(reference),
        kv=kv_scheme and kv_scheme.name,
        **result,
    )
