"""A stored model's perplexity, and its distance from a reference."""

import dataclasses
from typing import Any

from jax.typing import DTypeLike

from numfmt.checkpoints.containers.folder import Source
from numfmt.defaults import check_ranges
from numfmt.llm import evaluate
from numfmt.llm.layers import cache
from numfmt.llm.stored import StoredModel
from numfmt.pipeline import scoring, streaming
from numfmt.pipeline.options import corpus_of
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
    check_ranges(windows=windows, length=length)
    kv_scheme = None if kv is None else cache.cache_scheme(kv)
    stage = stages(progress)
    if not reference and kv:
        reference = model  # the same model, with a plain cache
    stored = StoredModel(model)
    first = stored if reference is None or reference == model else StoredModel(reference)
    corpus = corpus_of(text, field, first)
    for each in first, stored:
        scoring.check_length(each, each.config, length)
    if first.config.vocab_size != stored.config.vocab_size:
        raise ValueError(
            f"KL needs one vocabulary, but the two have {first.config.vocab_size} and "
            f"{stored.config.vocab_size} ids"
        )
    tokens = scoring.text_tokens(first, corpus, windows, length)

    baseline = streaming.load(first, samples=tokens is None, dtype=dtype)
    others = []
    if reference is not None:
        others.append(baseline if first is stored else streaming.load(stored, dtype=dtype))
    scored = scoring.sampled(baseline, windows, length, stage) if tokens is None else tokens
    advance = stage("Scoring", windows * (1 + len(others)))
    scores = evaluate(baseline, others, scored, kv=kv_scheme, on_window=advance)

    result: dict[str, Any] = dataclasses.asdict(scores[-1])
    if reference is None:
        result = dict.fromkeys(result) | {"perplexity": result["perplexity"]}
    else:
        result["reference_perplexity"] = scores[0].perplexity
    return Evaluation(
        scoring.setting_of(first, text, windows, length, dtype),
        model=str(model),
        reference=reference and str(reference),
        kv=kv_scheme and kv_scheme.name,
        **result,
    )
