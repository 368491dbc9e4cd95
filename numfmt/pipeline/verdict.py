"""What quantizing a checkpoint ends with."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any

from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.conventions.loaders import VERSIONS, VLLM
from numfmt.checkpoints.selection import Selection
from numfmt.pipeline.scoring import kl_text
from numfmt.pipeline.writing import Job, Outcome
from numfmt.quant.scheme import block_text
from numfmt.reporting import Parts, Report

_WORST_SHOWN = 5


class Verdict(Report):
    def _parts(self) -> Parts:
        yield f"Wrote {self.output} by {self.method}, in the {self.convention} convention"
        yield from self.notes
        yield from (_loader_text(name, **each) for name, each in self.loaders.items())
        if self.resumed_blocks:
            yield f"Resumed with {self.resumed_blocks} blocks already finished."
        for each in self.schemes:
            scales = f", with a scale per {block_text(each['block'])}" if each["block"] else ""
            yield f"Weights: {each['weights']} in {each['scheme']}{scales}"
        if self.activations:
            yield f"Activations: {self.activations}"
        if seen := self.calibration:
            source = seen["text"] or "the model's own samples"
            yield f"Calibrated on {seen['windows']} windows of {seen['length']} tokens of {source}"
        if self.rotated:
            yield f"Rotated as they run: {len(self.rotated)} weights"
        if losses := self.distillation:
            yield f"Distillation took the held-out KL from {losses[0]:.4f} to {min(losses):.4f}"
        yield (
            f"Size: {self.model_bytes / 1e6:.1f} MB, from {self.original_bytes / 1e6:.1f}; "
            f"{self.bits_per_weight:.2f} bits a quantized weight, "
            f"{self.bits_per_parameter:.2f} a parameter"
        )
        if "kl" in self:
            yield f"On {self.scored_windows} unseen windows of {self.scored_on}:"
            yield f"  KL from the original: {kl_text(self)} nats a token"
            yield f"  Perplexity: {self.perplexity:.3f}, from {self.original_perplexity:.3f}"
        if self.worst_layers:
            yield f"Worst layers, by the SQNR of their {'outputs' if seen else 'weights'}:"
        for each in self.worst_layers:
            yield "  {layer}: {sqnr_db:.1f} dB".format(**each)
        yield from _by_reason("Left alone", self.left_alone)
        yield from _by_reason("Fell back", self.fell_back)


def verdict_of(
    job: Job, outcome: Outcome, text: Source | None, quality: Mapping[str, Any]
) -> Verdict:
    """Gives a job's report. `text` is what it calibrated on, and `quality` has its scores."""
    options = job.options
    targets = options.targets
    activations = None if targets.activations is None else targets.activations.name
    if targets.static:
        activations = f"{activations} static"
    embeddings = None if options.picks_tables else targets.embeddings
    seen = {"text": text and str(text), "windows": options.windows, "length": options.length}
    return Verdict(
        model=str(job.model),
        output=str(job.output),
        method=options.method,
        activations=activations,
        embeddings=embeddings and embeddings.name,
        calibration=seen if options.calibrates else None,
        original_bytes=job.model.checkpoint.nbytes,
        notes=job.selection.notes,
        **_figures(job.selection, outcome),
        **quality,
    )


def _figures(selection: Selection, outcome: Outcome) -> dict[str, Any]:
    written = outcome.written
    finite = [(db, name) for name, db in outcome.sqnr_db.items() if math.isfinite(db)]
    used = collections.Counter(written.schemes.values())
    return {
        "convention": selection.tool,
        "loaders": {
            name: {"loads": answer.outcome == "loads", "remark": answer.remark}
            for name, answer in written.answers.items()
        },
        "schemes": [
            {"scheme": s.name, "block": s.block if s.scale_format else None, "weights": weights}
            for s, weights in used.most_common()
        ],
        "quantized": {f"{module}.weight": s.name for module, s in written.schemes.items()},
        "bits_per_weight": 8 * written.quantized_bytes / written.quantized_values,
        "bits_per_parameter": 8 * written.total_bytes / written.values,
        "rotated": {f"{module}.weight": block for module, block in written.rotations.items()},
        "distillation": outcome.held_out_kl,
        "model_bytes": written.total_bytes,
        "worst_layers": [{"layer": n, "sqnr_db": db} for db, n in sorted(finite)[:_WORST_SHOWN]],
        "left_alone": selection.left_alone,
        "fell_back": outcome.fell_back,
        "resumed_blocks": outcome.resumed_blocks,
    }


def _loader_text(name: str, loads: bool, remark: str | None) -> str:
    loader = f"{name} {VERSIONS[name]}"
    if not loads:
        return f"{loader} does not load this folder, and raises an error: {remark}."
    claim = "has kernels for this folder, by its source" if name == VLLM else "loads this folder"
    return f"{loader} {claim}; {remark}." if remark else f"{loader} {claim}."


def _by_reason(title: str, reasons: Mapping[str, str]) -> Parts:
    """Names that differ only in a block's number share a line, if no block is missing."""
    groups = collections.defaultdict(list)
    for name, reason in reasons.items():
        groups[re.sub(r"\.\d+\.", ".*.", name, count=1), reason].append(name)
    if groups:
        yield f"{title}:"
    for (pattern, reason), names in groups.items():
        numbers = sorted(int(n) for name in names for n in re.findall(r"\.(\d+)\.", name)[:1])
        is_run = len(names) > 1 and numbers == [*range(len(names))]
        for shown in [f"{pattern} ({len(names)})"] if is_run else names:
            yield f"  {shown}: {reason}"
