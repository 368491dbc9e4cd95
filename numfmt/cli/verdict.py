"""What `nfmt quantize` ends with."""

import collections
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numfmt.cli.output import say
from numfmt.cli.scoring import kl_text

if TYPE_CHECKING:
    from numfmt.checkpoints.selection import Selection
    from numfmt.llm.quantizing import Outcome

_WORST_SHOWN = 5


def of(setting: dict[str, Any], selection: "Selection", outcome: "Outcome") -> dict[str, Any]:
    written = outcome.written
    finite = [(db, name) for name, db in outcome.sqnr_db.items() if math.isfinite(db)]
    used = collections.Counter(written.schemes.values())
    return setting | {
        "convention": selection.tool,
        "schemes": [
            {"scheme": s.name, "block": s.block if s.scale_format else None, "weights": weights}
            for s, weights in used.most_common()
        ],
        "quantized": {f"{module}.weight": s.name for module, s in written.schemes.items()},
        "bits_per_weight": 8 * written.quantized_bytes / written.quantized_values,
        "model_bytes": written.total_bytes,
        "worst_layers": [{"layer": n, "sqnr_db": db} for db, n in sorted(finite)[:_WORST_SHOWN]],
        "left_alone": selection.left_alone,
        "fell_back": outcome.fell_back,
        "resumed_blocks": outcome.resumed_blocks,
    }


def show(output: Path, result: dict[str, Any], quality: dict[str, Any] | None) -> None:
    from numfmt.quant.scheme import block_text

    say(f"Wrote {output} by {result['method']}, in the {result['convention']} convention")
    for note in result["notes"]:
        say(note)
    if result["resumed_blocks"]:
        say(f"Resumed with {result['resumed_blocks']} blocks already finished.")
    for each in result["schemes"]:
        scales = f", with a scale per {block_text(each['block'])}" * bool(each["block"])
        say(f"Weights: {each['weights']} in {each['scheme']}{scales}")
    if result["activations"]:
        say(f"Activations: {result['activations']}")
    if seen := result["calibration"]:
        source = seen["text"] or "the model's own samples"
        say(f"Calibrated on {seen['windows']} windows of {seen['length']} tokens of {source}")
    say(
        f"Size: {result['model_bytes'] / 1e6:.1f} MB, from {result['original_bytes'] / 1e6:.1f}; "
        f"{result['bits_per_weight']:.2f} bits a quantized weight"
    )
    if quality:
        say("On {scored_windows} unseen windows of {scored_on}:".format(**quality))
        say(f"  KL from the original: {kl_text(quality)} nats a token")
        say("  Perplexity: {perplexity:.3f}, from {original_perplexity:.3f}".format(**quality))
    if result["worst_layers"]:
        say(f"Worst layers, by the SQNR of their {'outputs' if seen else 'weights'}:")
    for each in result["worst_layers"]:
        say("  {layer}: {sqnr_db:.1f} dB".format(**each))
    _print_by_reason("Left alone", result["left_alone"])
    _print_by_reason("Fell back", result["fell_back"])


def _print_by_reason(title: str, reasons: Mapping[str, str]) -> None:
    """Names that differ only in a block's number share a line, if no block is missing."""
    groups = collections.defaultdict(list)
    for name, reason in reasons.items():
        groups[re.sub(r"\.\d+\.", ".*.", name, count=1), reason].append(name)
    if groups:
        say(f"{title}:")
    for (pattern, reason), names in groups.items():
        numbers = sorted(int(n) for name in names for n in re.findall(r"\.(\d+)\.", name)[:1])
        is_run = len(names) > 1 and numbers == [*range(len(names))]
        for shown in [f"{pattern} ({len(names)})"] if is_run else names:
            say(f"  {shown}: {reason}")
